"""Which of the saves on disk are checkpoints. A server asks that of its folder, and a client of all shards'."""

from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_hexdigest

from .parameters_pb2 import CheckpointInfo, SaveInfo

ONLY_SAVE = 1  # the number of a save whose name follows from its contents


def joined(folders: Iterable[Iterable[SaveInfo]]) -> list[SaveInfo]:
    """Each save, with the parts that any of the folders has."""
    saves: dict[tuple[str, int, int], SaveInfo] = {}
    for each in (save for folder in folders for save in folder):
        save = saves.setdefault((each.checkpoint, each.number, each.count), SaveInfo())
        saved = max(save.saved, each.saved)
        save.MergeFrom(each)
        save.saved = saved
    return list(saves.values())


def is_whole(save: SaveInfo) -> bool:
    """Whether all of its parts were written. One may be missing since, which a load then says."""
    return save.is_committed or len(save.part_bytes) == save.count


def current(folders: Sequence[Sequence[SaveInfo]]) -> dict[str, SaveInfo]:
    """Each checkpoint's save, the oldest first.

    A name has several only if a save died before it removed the last. A single file then wins if every folder has it,
    since it may be the later one, and otherwise the highest number.
    """
    singles = set.intersection(*[{each.checkpoint for each in folder if each.count == 1} for folder in folders])
    ranked = sorted(joined(folders), key=lambda each: (each.count == 1 and each.checkpoint in singles, each.number))
    winners = {each.checkpoint: each for each in ranked if is_whole(each)}
    return dict(sorted(winners.items(), key=lambda item: (item[1].saved, item[0])))


def described(saves: Iterable[SaveInfo]) -> list[CheckpointInfo]:
    return [
        CheckpointInfo(name=each.checkpoint, bytes=sum(each.part_bytes.values()), saved=each.saved) for each in saves
    ]


def name_by_contents(steps: int, contents: object) -> str:
    return f"step-{steps}-{xxh3_64_hexdigest(repr(contents).encode())[:12]}"
