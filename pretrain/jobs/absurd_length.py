"""Refuses a new run whose length is a shipped recipe's, and would read a small corpus absurdly often."""

from unimass.data_tools.common.errors import UserError, arg
from unimass.pretrain.config.layers import file_layers, has_length
from unimass.pretrain.jobs.job import Job

ABSURD_PASSES = 100  # over the data; BERT made about 40


def refuse_absurd_length(job: Job, recipe_name: str) -> None:
    """A length that the user gave stands, as does that of a run with a checkpoint."""
    own_layers = [*file_layers(recipe_name, shipped=False), dict.fromkeys(job.origin.typed or (), True)]
    is_users = any(map(has_length, own_layers)) or all(stage.length.is_absolute for stage in job.course.stages)
    if is_users or any(job.run.readable_checkpoints()):
        return
    if job.recipe.train.epochs:
        _refuse_lopsided_epochs(job)
    elif (passes := job.passes_up_to(job.stop_after or job.recipe.steps)) > ABSURD_PASSES:
        found = f"the recipe's {job.recipe.steps:,} steps would read this data {passes:,.0f} times"
        remedy = f"give a length with {arg.epochs}, {arg.tokens} or {arg.steps}, or let `plan --gpu-hours` choose"
        raise UserError(f"{found}, and the model would learn it by heart; {remedy}")


def _refuse_lopsided_epochs(job: Job) -> None:
    """An epoch is as long as all the corpora together, and their weights may spend most of it on a small one."""
    steps = min(len(job.stage_steps), (job.stop_after or job.recipe.steps) - job.first_step)
    passes = job.epochs_of_sources(steps)
    if len(job.mixture.corpora) > 1 and max(passes) > ABSURD_PASSES:
        folder = job.rows("train").sources[passes.index(max(passes))].corpus.folder
        found = f"the recipe's epochs count all corpora together, so it would read {folder} {max(passes):,.0f} times"
        raise UserError(
            f"{found}, and the model would learn it by heart; give a length with {arg.tokens} or {arg.steps}"
        )
