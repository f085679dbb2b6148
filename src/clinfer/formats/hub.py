"""Models from the Hugging Face Hub, through its own client and cache."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from clinfer.errors import ModelError
from clinfer.formats.files import open_file

if TYPE_CHECKING:
    from huggingface_hub import HfUri

__all__ = ["download"]

_FORM = "hf://[models/|datasets/|spaces/]owner/repo[@revision]/path/to/file"


def download(address: str) -> Path:
    """Fetches "owner/repo/path" or whatever else follows hf://, and the external data of an ONNX model."""
    from huggingface_hub import errors, parse_hf_uri

    address = f"hf://{address}"
    try:
        uri = parse_hf_uri(address)
    except errors.HfUriError as error:
        raise ModelError(f"{address} is not of the form {_FORM}: {error}") from None
    if uri.is_bucket or not uri.path_in_repo:
        raise ModelError(f"{address} is not of the form {_FORM}")
    name = PurePosixPath(uri.path_in_repo)
    path = _fetch(uri, name)
    for location in _external_files(path):
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"{address}: its external data {str(location)!r} lies outside the model's folder")
        _fetch(uri, name.parent / location)
    return path


def _fetch(uri: HfUri, name: PurePosixPath) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(uri.id, str(name), repo_type=uri.type, revision=uri.revision))
    except errors.GatedRepoError:
        cause = "the repository is gated: accept its terms on its page and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "there is no such repository, or it is private and needs `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"the repository has no branch, tag or commit {uri.revision!r}"
    except errors.LocalEntryNotFoundError:
        cause = "the Hub cannot be reached, and the file is not in the local cache"
    except errors.EntryNotFoundError:
        cause = "the repository has no such file"
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
    raise ModelError(f"cannot fetch {replace(uri, path_in_repo=str(name)).to_uri()}: {cause}")


def _external_files(path: Path) -> list[PurePosixPath]:
    if path.suffix != ".onnx":
        return []
    from clinfer.formats.onnx import external_files

    return list(map(PurePosixPath, external_files(open_file(path, "the model"))))
