"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from graph_proposer.checkpoint.report import cause


@contextmanager
def _asking_the_hub(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP library has classes of its own
        raise ConnectionError(f"Cannot get {what!r} from the Hugging Face Hub: {cause(error)}") from None


@dataclass(frozen=True)
class LocalFile:
    path: Path

    def read(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    @property
    def size(self) -> int:
        return self.path.stat().st_size


@dataclass(frozen=True)
class RemoteFile:
    """Read by ranges, so that only what is asked for travels."""

    url: str

    def read(self, start: int, length: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        request = hub.get_session().stream("GET", self.url, headers=headers, follow_redirects=True, timeout=30)
        with _asking_the_hub(self.url), request as reply:
            if reply.status_code != 206:  # a 200 would be the whole file
                raise ConnectionError(f"a request for part of it got status {reply.status_code}")
            return reply.read()

    @property
    def size(self) -> int:
        with _asking_the_hub(self.url):
            return hub.get_hf_file_metadata(self.url).size or 0


@dataclass
class Source:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    only_if_cached: bool = False  # a name whose config is not in the Hub's cache is then not looked up

    @cached_property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @cached_property
    def folder(self) -> Path:
        """For a name on the Hub, its snapshot in the cache, which may hold only the config."""
        if self.is_local:
            return Path(self.name)
        if Path(self.name).is_file():
            raise ValueError(f"{self.name!r} is a file, not a checkpoint's folder.")
        try:
            config = hub.hf_hub_download(
                self.name, "config.json", revision=self.revision, local_files_only=self.only_if_cached
            )
        except HFValidationError:
            raise ValueError(f"There is no folder {self.name!r}.") from None
        except Exception as error:
            raise ValueError(f"{self.name!r} is not a folder, and the Hub did not give it: {cause(error)}") from None
        return Path(config).parent

    @cached_property
    def file_names(self) -> list[str]:
        here = [path.name for path in self.folder.iterdir() if path.is_file()]
        is_whole = "model.safetensors" in here or "model.safetensors.index.json" in here
        if self.is_local or hub.constants.HF_HUB_OFFLINE or is_whole:
            return sorted(here)
        with _asking_the_hub(self.name):
            return sorted(
                name for name in hub.HfApi().list_repo_files(self.name, revision=self.revision) if "/" not in name
            )

    def file(self, name: str) -> LocalFile | RemoteFile:
        if self.is_local or hub.constants.HF_HUB_OFFLINE or (self.folder / name).is_file():
            return LocalFile(self.folder / name)
        return RemoteFile(hub.hf_hub_url(self.name, name, revision=self.revision))

    def download(self, name: str) -> Path:
        if self.is_local or (self.folder / name).is_file():
            return self.folder / name
        with _asking_the_hub(f"{self.name}/{name}"):
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision, cache_dir=self.download_dir))

    def json(self, name: str) -> dict[str, Any]:
        path = self.download(name)
        if not path.is_file():
            raise ValueError(f"There is no {name} in {self.name!r}.")
        try:
            content = json.loads(path.read_text(encoding="utf-8"))  # as strictly as vLLM will
        except ValueError as error:
            raise ValueError(f"{str(path)!r} is not JSON in UTF-8 without a byte order mark: {error}.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{str(path)!r} does not hold a JSON object.")
        return content
