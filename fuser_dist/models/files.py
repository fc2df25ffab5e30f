"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import importlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fuser_dist as fuser
from fuser_dist import FuserError
from fuser_dist.models.decoder import CheckpointError

CONFIG = "config.json"
_FRESH_SECONDS = 60  # for so long, one rank's look-up of the latest revision serves the others


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FuserError(f"{error}: install fuser-dist[models]") from None


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def find(self, *names: str) -> Path | None:
        """The first of these files that there is."""
        return next((self.path / name for name in names if (self.path / name).is_file()), None)


class Repository:
    """A model on the hub. Ranks that share a cache take turns, and only the first one asks.

    They meet at a lock in the cache and not in a collective, so one rank may read a file alone.
    """

    def __init__(self, name: str) -> None:
        self.name, self._hub = name, library("huggingface_hub")
        self._settings = library("huggingface_hub.constants")
        own = "--".join(["models", *name.split("/")])
        self._locks = Path(self._settings.HF_HUB_CACHE, ".locks", own)
        with self._blaming(CONFIG):
            library("huggingface_hub.utils").validate_repo_id(name)
            self._revision = self._latest_config().parent.name

    def find(self, *names: str) -> Path | None:
        """One of these files, or None if the hub has none. A hub that fails is an error."""
        with self._blaming(names[0]):
            for name in names:
                if isinstance(path := self._cached(name, self._revision), str):
                    return Path(path)
        return next(filter(None, map(self._fetch, names)), None)

    def _cached(self, name: str, revision: str) -> object:
        """A path, a mark that the revision has no such file, or None if nobody has asked."""
        return self._hub.try_to_load_from_cache(self.name, name, revision=revision)

    def _latest_config(self) -> Path:
        stamp = self._locks / "fuser_dist.asked"
        with self._turn():
            with suppress(OSError):
                fresh = abs(time.time() - stamp.stat().st_mtime) < _FRESH_SECONDS
                known = self._cached(CONFIG, "main")
                if fresh and isinstance(known, str) and fuser.world().size > 1:
                    return Path(known)
            path = Path(self._hub.hf_hub_download(self.name, CONFIG))
            with suppress(OSError):
                stamp.touch()
            return path

    def _fetch(self, name: str) -> Path | None:
        with self._blaming(name), self._turn():
            known = self._cached(name, self._revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
            try:
                return Path(self._hub.hf_hub_download(self.name, name))
            except Exception as error:
                # Offline, the cache is all that there is.
                if self._settings.HF_HUB_OFFLINE or _status(error) == 404:
                    return None
                raise

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._settings.HF_HUB_OFFLINE:
                with suppress(OSError):  # a cache that is read-only needs no lock
                    self._locks.mkdir(parents=True, exist_ok=True)
                    lock = library("huggingface_hub.utils").WeakFileLock
                    stack.enter_context(lock(self._locks / "fuser_dist.lock"))
            yield

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            status = _status(error)
            cause = f"it answers with the status {status}: {error}" if status else error
            raise CheckpointError(
                f"{self.name} is not a folder, and its {name} cannot be had from the hub: {cause} "
                "(with HF_HUB_OFFLINE=1, the files in the cache are taken for all that it has)"
            ) from None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The hub's client calls a busy hub's file "not found" too."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None
