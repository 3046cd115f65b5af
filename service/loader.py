"""The threads on which versions are loaded and freed."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..runtime.errors import ModelError
from ..tasks.errors import MaskwellError
from .listings import damage_of
from .served import Served, Stamp, give_way, open_version, return_memory
from .settings import ServerSettings


class Lane:
    """One load at a time, which bounds the memory that a change takes."""

    def __init__(self, settings: ServerSettings) -> None:
        self.turn = asyncio.Lock()
        self.thread = ThreadPoolExecutor(1, "maskwell-load", None if settings.triton else give_way)


class Loader:
    def __init__(self, settings: ServerSettings) -> None:
        self.usual, self.for_rollbacks = Lane(settings), Lane(settings)
        self._settings = settings
        self._mapped: dict[Served, dict[Path, os.stat_result]] = {}  # of every open version
        self._leaving: set[Served] = set()  # until their last request ends

    @property
    def held(self) -> set[tuple[str, int]]:
        return {(model.name, model.version) for model in self._mapped}

    async def open(self, lane: Lane, name: str, version: int, stamp: Stamp) -> Served:
        loop = asyncio.get_running_loop()
        model, mapped = await loop.run_in_executor(lane.thread, self._open, name, version, stamp)
        self._mapped[model] = mapped
        return model

    def is_overwritten(self, model: Served) -> bool:
        """Whether its weights were changed in place, so that a request could end the process."""
        for path, then in self._mapped[model].items():
            with suppress(OSError):
                now = path.stat()
                is_changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                if is_changed and os.path.samestat(now, then):
                    return True
        return False

    def retire(self, model: Served) -> None:
        self._leaving.add(model)
        self.free_if_unused(model)

    def free_if_unused(self, model: Served) -> None:
        if not model.users and model in self._leaving:
            self._leaving.remove(model)
            del self._mapped[model]
            self.usual.thread.submit(model.close)
            self.usual.thread.submit(return_memory)

    async def close(self) -> None:
        for model in self._mapped:
            self.usual.thread.submit(model.close)
        self._mapped, self._leaving = {}, set()
        for lane in (self.for_rollbacks, self.usual):
            await asyncio.to_thread(lane.thread.shutdown)

    def _open(
        self, name: str, version: int, stamp: Stamp
    ) -> tuple[Served, dict[Path, os.stat_result]]:
        folder = self._settings.repository / name / str(version)
        try:
            mapped = {} if self._settings.triton else {x: x.stat() for x in folder.glob("*.data")}
            model = open_version(self._settings, name, version, stamp)
        except Exception as error:
            problem = str(error)
            if not isinstance(error, MaskwellError):
                problem = f"{name} version {version} cannot be loaded ({error!r}); export it again"
        else:
            # Triton's refusal of damaged files is the version's fault, and not Triton's.
            if not (model.pipeline.is_refused and damage_of(folder)):
                return model, mapped
            problem = str(model.pipeline.problem)
            model.close()
        return_memory()
        raise ModelError(damage_of(folder) or problem)
