"""The work of `clean`: from a crawl to a folder of documents that `tokenizer` and `prepare` read."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from unimass.data_tools.cleaning.job import CleaningJob, Outcome
from unimass.data_tools.cleaning.languages import Detector
from unimass.data_tools.cleaning.local import run_locally
from unimass.data_tools.cleaning.overlap import index_excluded, save_index
from unimass.data_tools.cleaning.passes import Failure
from unimass.data_tools.cleaning.rules import CleaningOptions
from unimass.data_tools.cleaning.sample import clean_sample
from unimass.data_tools.cleaning.writing import REMOVED_FOLDER
from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.files import PARTIAL_PREFIX, atomic_file
from unimass.data_tools.common.system import usable_cores
from unimass.data_tools.reading.all_texts import files_of_tests
from unimass.data_tools.reading.cleaned import JOB_FILE, KEPT_FOLDER, is_cleaned, kept_files
from unimass.data_tools.reading.readers import report_notes
from unimass.pretrain.commands.data import CleanResult
from unimass.pretrain.ranks.signals import interrupt_once, stop_signals_handled_by
from unimass.pretrain.requests.data import CleanRequest
from unimass.pretrain.runs.lock import claim
from unimass.pretrain.submitting.cleaning_jobs import Cluster, queued_jobs

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
FORECAST_TASKS = 8  # a smaller job is done about as soon as its forecast would be
FORECAST_DOCUMENTS = 100


@stop_signals_handled_by(interrupt_once)
def clean(request: CleanRequest) -> CleanResult:
    """Cleans the request's files, or a sample of them, and returns the counts."""
    reader, paths = request.reader_and_files()
    Detector(request.lang)  # which refuses a language that it does not know
    excluded = files_of_tests(request.exclude)
    paths = _without_own_files(paths, request.out)
    job = CleaningJob.of(paths, excluded, reader, request.subset(CleaningOptions), request.out)
    cluster = Cluster.of(request.site, request.sbatch, request.workers) if request.slurm else None
    _refuse_foreign_folder(request.out)
    with claim(job.out / LOCK_FILE, request.out):
        earlier = _job_to_go_on_with(job, request)
        if request.sample:
            outcome = _report_on_sample(job, request.sample, request.workers or usable_cores())
        else:
            outcome = _finished(earlier or _begun(job), cluster, request.workers or usable_cores())
        shutil.rmtree(job.work, ignore_errors=True)
        for leftover in job.out.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()
    report_notes(outcome.notes)
    steps = ", ".join(f"{step} {count:,}" for step, count in outcome.removed.items())
    log.info("kept %s of %s documents%s", f"{outcome.kept:,}", f"{outcome.read:,}", steps and f"; removed by {steps}")
    log.info("wrote %s", request.out / job.report.name)
    if outcome.warning:
        log.warning("%s; the report has samples", outcome.warning)
    return CleanResult(request.out, outcome.read, outcome.kept, outcome.removed, outcome.notes)


def _without_own_files(paths: list[Path], out: Path) -> list[Path]:
    """The inputs without what an earlier run wrote to `out`, which a pattern such as `**/*.gz` matches too."""
    if not is_cleaned(out):
        return paths
    earlier = CleaningJob.load(out)
    own = (earlier.work, earlier.report, *(earlier.out / name for name in (JOB_FILE, KEPT_FOLDER, REMOVED_FOLDER)))
    if not (others := [path for path in paths if not any(map(path.resolve().is_relative_to, own))]):
        raise UserError(f"the input is inside {arg.out} {out}; choose another folder")
    return others


def _refuse_foreign_folder(out: Path) -> None:
    if out.exists() and not is_cleaned(out):
        names = (path.name for path in out.iterdir()) if out.is_dir() else [out.name]
        if any(name != LOCK_FILE and not name.startswith(PARTIAL_PREFIX) for name in names):
            raise UserError(f"{out} already exists and is not an empty folder; remove it or choose another {arg.out}")


def _job_to_go_on_with(job: CleaningJob, request: CleanRequest) -> CleaningJob | None:
    """The same job, if the folder has it. A sample gives way to any other, and so does a job that met a mistake."""
    if not is_cleaned(job.out) or (earlier := CleaningJob.load(job.out)).is_sample:
        return None
    if queued_jobs(earlier) and not request.slurm:
        raise UserError(f"{request.out} is in use by Slurm's jobs; add {arg.slurm} to follow them, or cancel them")
    difference = f"no {arg.sample}" if request.sample else job.difference_from(earlier)
    if not difference:
        if earlier.outcome and earlier.outcome.kept:
            kept_files(request.out)  # which refuses a folder that has lost any
        return earlier
    if (failure := Failure.of(earlier)) and failure.is_mistake and not queued_jobs(earlier):
        return None
    state = "was made" if earlier.outcome else "was begun"
    raise UserError(f"{request.out} {state} with {difference}; remove it or choose another {arg.out}")


def _clear(job: CleaningJob) -> None:
    """Leaves the folder marked as ours and as holding no work, so that a kill at any later moment does no harm."""
    job.model_copy(update={"is_sample": True}).save()
    with suppress(FileNotFoundError):
        shutil.rmtree(job.work)
    job.report.unlink(missing_ok=True)


def _report_on_sample(job: CleaningJob, size: int, workers: int) -> Outcome:
    index = index_excluded(job)
    _clear(job)
    outcome, page = clean_sample(job, size, index, workers)
    with atomic_file(job.report) as partial:
        partial.write_bytes(page)
    return outcome


def _begun(job: CleaningJob) -> CleaningJob:
    """The job, once its test sets are indexed, a sample has shown no mistake, and its folder holds it."""
    index = index_excluded(job)
    _clear(job)
    if job.tasks >= FORECAST_TASKS and (warning := clean_sample(job, FORECAST_DOCUMENTS, index, 1)[0].warning):
        log.warning("in a sample, %s; if that is not meant, stop and tune with %s", warning, arg.sample)
    save_index(job, index)
    job.save()
    return job


def _finished(job: CleaningJob, cluster: Cluster | None, workers: int) -> Outcome:
    if not job.outcome:
        if not queued_jobs(job):
            Failure.path(job).unlink(missing_ok=True)
        cluster.run(job) if cluster else run_locally(job, workers)
    outcome = CleaningJob.load(job.out).outcome
    assert outcome, f"{job.out / JOB_FILE} has no outcome after its last pass"
    return outcome
