"""The image files in a folder, and an account of the files that are passed over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .images import FORMAT_NAMES, is_image_file, is_stray
from .words import first_few

__all__ = ["Listing", "list_images", "skipped_notes"]

# Image formats are too many to list, so any file that is not known to be something else may be an image.
_NOT_IMAGES = {".aae", ".csv", ".html", ".json", ".jsonl", ".md", ".py", ".toml", ".tsv", ".txt", ".xml", ".xmp"}
_NOT_IMAGES |= {".yaml", ".yml", "license", "readme"}


@dataclass(frozen=True)
class Listing:
    images: list[Path]
    skipped: list[Path]
    """Files that may be images, of a type that is not read."""


def list_images(folder: Path) -> Listing:
    """List the image files in and below a folder, in a stable order."""
    listing = Listing([], [])
    for file in _files(folder):
        if is_image_file(file):
            listing.images.append(file)
        elif (file.suffix or file.name).lower() not in _NOT_IMAGES:
            listing.skipped.append(file)
    return listing


def skipped_notes(files: Sequence[Path]) -> tuple[str, ...]:
    if not files:
        return ()
    count = "1 file was" if len(files) == 1 else f"{len(files):,} files were"
    return (f"{count} skipped, since only {FORMAT_NAMES} files are read: {first_few(files)}",)


def _files(folder: Path) -> Iterator[Path]:
    for entry in sorted(entry for entry in folder.iterdir() if not is_stray(entry)):
        yield from _files(entry) if entry.is_dir() else [entry]
