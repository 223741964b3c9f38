"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from graph_proposer.checkpoint.limits import MAX_CONFIG_BYTES, read_json
from graph_proposer.checkpoint.wording import some
from graph_proposer.errors import cause


@contextmanager
def _asking_the_hub(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP library has classes of its own
        raise ConnectionError(f"Cannot get {what!r} from the Hugging Face Hub: {cause(error)}") from None


@dataclass
class Source:
    name: str
    revision: str | None = None
    download_dir: str | None = None  # where vLLM keeps weights. Configs are in the Hub's own cache even so
    only_if_cached: bool = False  # a name whose config is not in the Hub's cache is then not looked up
    downloads: bool = False  # whole files, as vLLM does, where otherwise only parts of them would be read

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

    @property
    def commit(self) -> str:
        """Of a name on the Hub. Every file is taken from the config's commit, even if the branch moves meanwhile."""
        return self.folder.name

    @cached_property
    def on_disk(self) -> dict[str, Path]:
        folders = [self.folder]
        if self.download_dir and not self.is_local:  # a cache of the same layout
            folders.append(Path(self.download_dir, *self.folder.parts[-3:]))
        return {path.name: path for folder in folders for path in folder.glob("*") if path.is_file()}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of each file that the checkpoint has, in bytes."""
        if not (self.is_local or hub.is_offline_mode() or "model.safetensors" in self.on_disk):
            try:
                with _asking_the_hub(self.name):
                    entries = hub.HfApi().list_repo_tree(self.name, revision=self.commit)
                    return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
            except ConnectionError:  # vLLM then loads what an earlier start has left
                if not (
                    self.downloads and any(name.endswith((".safetensors", ".bin", ".pt")) for name in self.on_disk)
                ):
                    raise
        return {name: path.stat().st_size for name, path in sorted(self.on_disk.items())}

    def download(self, name: str) -> Path:
        if name not in self.on_disk and not self.is_local:
            with _asking_the_hub(f"{self.name}/{name}"):
                path = hub.hf_hub_download(self.name, name, revision=self.commit, cache_dir=self.download_dir)
            self.on_disk[name] = Path(path)
        return self.on_disk.get(name, self.folder / name)

    def read(self, name: str, start: int, length: int) -> bytes:
        if name in self.on_disk:
            with self.on_disk[name].open("rb") as file:
                file.seek(start)
                return file.read(length)
        # The Hub's own file objects would take a whole shard into memory from a mirror that ignores the range.
        url = hub.hf_hub_url(self.name, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        with _asking_the_hub(url), hub.get_session().stream("GET", url, headers=headers, timeout=30) as reply:
            if reply.status_code != 206:
                raise ConnectionError(f"a request for part of it got status {reply.status_code}")
            return reply.read()

    def config(self) -> dict[str, Any]:
        try:
            path = self.on_disk["config.json"]
        except (KeyError, ValueError) as error:
            message = f"There is no config.json in {self.name!r}." if self.is_local else str(error)
            if found := self._subfolders():
                message = f"The checkpoint in {self.name!r} is in the subfolder {some(found)}. Name a copy of that."
            raise ValueError(message) from None
        return read_json(path, MAX_CONFIG_BYTES)

    def _subfolders(self) -> list[str]:
        """Those that hold a checkpoint."""
        if self.is_local:
            return sorted(path.parent.name for path in self.folder.glob("*/config.json"))
        try:
            names = [] if self.only_if_cached else hub.HfApi().list_repo_files(self.name, revision=self.revision)
        except Exception:  # only a hint is lost, and the caller has the cause
            return []
        return sorted(name.removesuffix("/config.json") for name in names if name.endswith("/config.json"))
