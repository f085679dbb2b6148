"""Models from the Hugging Face Hub, through its own client and cache."""

from pathlib import Path, PurePosixPath

from clinfer.errors import ModelError
from clinfer.formats.files import open_file

__all__ = ["download"]


def download(address: str) -> Path:
    """Fetches "owner/repo/path", and the files that hold its weights if it is an ONNX model with external data."""
    parts = address.split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"hf://{address} is not of the form hf://owner/repo/path/to/file")
    repository, name = "/".join(parts[:2]), PurePosixPath(parts[2])
    path = _fetch(repository, name)
    for location in _external_files(path):
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"hf://{address}: its external data {str(location)!r} lies outside the model's folder")
        _fetch(repository, name.parent / location)
    return path


def _fetch(repository: str, name: PurePosixPath) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, str(name)))
    except errors.GatedRepoError:
        cause = "the repository is gated: accept its terms on its page and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "there is no such repository, or it is private and needs `hf auth login`"
    except errors.LocalEntryNotFoundError:
        cause = "the Hub cannot be reached, and the file is not in the local cache"
    except errors.EntryNotFoundError:
        cause = "the repository has no such file"
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
    raise ModelError(f"cannot fetch hf://{repository}/{name}: {cause}")


def _external_files(path: Path) -> list[PurePosixPath]:
    if path.suffix != ".onnx":
        return []
    from clinfer.formats.onnx import external_files

    return list(map(PurePosixPath, external_files(open_file(path, "the model"))))
