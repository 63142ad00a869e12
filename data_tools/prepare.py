"""`unimass prepare`: tokenize files into shards.

The input files are cut into groups, and each group becomes shards and a receipt on its own. So a killed run goes on
where it stopped, a job array shares the groups, and the result is the same either way.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from data_tools.corpus import MANIFEST_FILE, SPLITS, UNNAMED_LANGUAGE, Manifest, Shard, Split
from data_tools.errors import UserError
from data_tools.files import PARTIAL_PREFIX, atomic_file, read_json, sha256, write_json
from data_tools.indexed import IndexedDatasetWriter, bin_and_idx
from data_tools.readers import Reader
from data_tools.tokenizer import MODEL_FILE, Tokenizer

GROUP_BYTES = 256 * 2**20
CHUNK_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class _Group:
    number: int
    files: list[Path]
    signature: str  # of the files and the settings, taken before reading: a file may still be growing
    receipt: Path

    def finished_shards(self) -> list[Shard] | None:
        receipt = read_json(self.receipt) if self.receipt.exists() else {}
        return [Shard(**shard) for shard in receipt["shards"]] if receipt.get("inputs") == self.signature else None


@dataclass(frozen=True)
class Preparation:
    files: Sequence[Path]
    tokenizer: Tokenizer
    out: Path
    reader: Reader
    language: str = UNNAMED_LANGUAGE
    validation_share: float = 0.01
    group_bytes: int = GROUP_BYTES

    def run(self, task: int = 0, tasks: int = 1) -> Manifest | None:
        """Prepare the groups of one task. Whichever task finishes last writes the manifest, and returns it."""
        if not 0 <= self.validation_share <= 0.5:
            raise UserError(f"--validation-share must be from 0 to 0.5, not {self.validation_share}")
        groups = [self._group(number, files) for number, files in enumerate(self._batches_of_files())]
        self._refuse_to_overwrite(groups)
        self.out.mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(self.out)  # first, so that it marks the folder as ours
        for group in groups[task::tasks]:
            if group.finished_shards() is None:
                self._write_group(group)
        finished = [group.finished_shards() for group in groups]
        if None in finished:
            return None
        return self._write_manifest([shard for shards in finished for shard in shards or []])

    def _batches_of_files(self) -> Iterator[list[Path]]:
        files: list[Path] = []
        size = 0
        for file in self.files:
            if size >= self.group_bytes:
                yield files
                files, size = [], 0
            files.append(file)
            size += file.stat().st_size
        yield files

    def _group(self, number: int, files: list[Path]) -> _Group:
        inputs = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        settings = (self.tokenizer.fingerprint, self.reader, self.language, self.validation_share)
        signature = hashlib.sha256(repr((inputs, settings)).encode()).hexdigest()
        return _Group(number, files, signature, self.out / f"receipt-{number:05d}.json")

    def _refuse_to_overwrite(self, groups: list[_Group]) -> None:
        advice = "remove it or choose another --out"
        has_shards, marker = any(self.out.glob("*.bin")), self.out / MODEL_FILE
        if marker.exists() and marker.read_bytes() != self.tokenizer.model:
            raise UserError(f"{self.out} holds another tokenizer; {advice}")
        if has_shards and not marker.exists():
            raise UserError(f"{self.out} holds .bin files that `prepare` did not write; {advice}")
        if (self.out / MANIFEST_FILE).exists():
            same_groups = set(self.out.glob("receipt-*.json")) == {group.receipt for group in groups}
            if not same_groups or any(group.finished_shards() is None for group in groups):
                raise UserError(f"{self.out} already holds other data; {advice}")

    def _write_group(self, group: _Group) -> None:
        group.receipt.unlink(missing_ok=True)
        for leftover in self.out.glob(f"{PARTIAL_PREFIX}*-{group.number:05d}.*"):
            leftover.unlink()
        prefixes = {split: self.out / f"{split}-{group.number:05d}" for split in SPLITS}
        with ExitStack() as stack:
            writers = {}
            for split, prefix in prefixes.items():
                bin_path, idx_path = (stack.enter_context(atomic_file(path)) for path in bin_and_idx(prefix))
                writers[split] = stack.enter_context(IndexedDatasetWriter(bin_path, idx_path, len(self.tokenizer)))
            texts = tqdm(self.reader.documents(group.files), desc=group.files[0].name, unit=" documents", disable=None)
            documents = (document for chunk in _chunks(texts) for document in self.tokenizer.encode(chunk))
            for index, document in enumerate(documents):
                writers[self._split_of(index)].add(document)
        shards = []
        for split, writer in writers.items():
            if len(writer):
                shards.append(_shard(prefixes[split], split, writer).model_dump())
            else:  # Megatron cannot open an empty pair
                for path in bin_and_idx(prefixes[split]):
                    path.unlink()
        write_json(group.receipt, {"inputs": group.signature, "shards": shards})

    def _split_of(self, index: int) -> Split:
        """Evenly spaced documents from the second on, so that two documents are enough to fill both splits."""
        share = self.validation_share
        return "validation" if math.ceil(index * share) > math.ceil((index - 1) * share) else "train"

    def _write_manifest(self, shards: list[Shard]) -> Manifest:
        if not shards:
            raise UserError("the input holds no text")
        manifest = Manifest(
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            language=self.language,
            tokenizer_sha256=self.tokenizer.fingerprint,
            shards=shards,
        )
        write_json(self.out / MANIFEST_FILE, manifest.model_dump())
        return manifest


def _shard(prefix: Path, split: Split, writer: IndexedDatasetWriter) -> Shard:
    bin_sha256, idx_sha256 = map(sha256, bin_and_idx(prefix))
    counts = {"documents": len(writer), "tokens": writer.tokens}
    return Shard(name=prefix.name, split=split, **counts, bin_sha256=bin_sha256, idx_sha256=idx_sha256)


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Enough text at a time to keep every thread of the tokenizer busy."""
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
