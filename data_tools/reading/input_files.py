"""From the paths, folders, patterns and hub names on a command line to a list of inputs."""

import glob
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from unimass.data_tools.common.errors import UserError, arg
from unimass.data_tools.common.hub import looks_like_hub_name
from unimass.data_tools.reading.cleaned import is_cleaned, kept_files
from unimass.data_tools.reading.formats import extension_of

log = logging.getLogger(__name__)

NOTES = {"README", "LICENSE", "LICENCE"}
DATASET_MARKERS = ("state.json", "dataset_dict.json")  # what `save_to_disk` writes


def find_files(names: Iterable[str | Path]) -> list[Path]:
    """The files that these names stand for, in order. A `datasets` folder or hub name counts as one file."""
    files = [file for name in names for file in _expand(str(name))]
    if not files:
        raise UserError("the input holds no files")
    seen: dict[Path, Path] = {}
    for file in files:
        if file.resolve() in seen:
            raise UserError(f"{file} is in the input twice (also as {seen[file.resolve()]}); name it once")
        seen[file.resolve()] = file
    return files


def parallel_files(source: Path | None, target: Path | None) -> list[Path]:
    """The two files of a parallel text, or none if neither was given."""
    paths = [path for path in (source, target) if path]
    if len(paths) == 1:
        raise UserError(f"give both {arg.source} and {arg.target}")
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{missing[0]} is not a file")
    return paths


def size_and_time(path: Path) -> tuple[int, int]:
    """An input's bytes and time of last change, by which to notice a change. For a hub dataset both are 0."""
    stats = [file.stat() for file in ([path] if path.is_file() else path.rglob("*.arrow"))]
    return sum(stat.st_size for stat in stats), max((stat.st_mtime_ns for stat in stats), default=0)


def _expand(name: str) -> list[Path]:
    if Path(name).is_file():
        return [Path(name)]
    if Path(name).exists():
        return _without_notes(sorted(_walk(Path(name))))
    if glob.has_magic(name):
        if not (matches := sorted(glob.glob(name, recursive=True))):  # noqa: PTH207, since it may be absolute
            raise UserError(f"no file matches {name}")
        return _without_notes(dict.fromkeys(file for match in matches for file in sorted(_walk(Path(match)))))
    repository = name.partition(":")[0]
    if "/" in repository and looks_like_hub_name(repository) and not extension_of(Path(repository)):
        return [Path(name)]
    raise UserError(f"{name} is not a file or a folder")


def _walk(path: Path) -> Iterator[Path]:
    """The files at or below a path, but for hidden ones. It follows links, of which corpora are often made.

    Of a folder that `clean` wrote, they are those of the kept documents.
    """
    if path.is_file() or (any((path / marker).exists() for marker in DATASET_MARKERS) and any(path.rglob("*.arrow"))):
        yield path
    elif is_cleaned(path):
        yield from kept_files(path)
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child)
    else:
        raise UserError(f"{path} is not a file or a folder")


def _without_notes(files: Iterable[Path]) -> list[Path]:
    kept = []
    for file in files:
        if file.name.partition(".")[0].upper() in NOTES:
            log.info("leaving out %s", file)
        else:
            kept.append(file)
    return kept
