"""Which versions this worker serves. It follows the repository, and changes on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..runtime.errors import ModelError, OverloadedError, UnknownModelError
from ..runtime.repository import Repository, split_version
from ..tasks.errors import MaskwellError, quote
from .calls import current_call, log
from .metrics import BROKEN_VERSIONS
from .served import Served, Stamp, give_way, open_version, return_memory, stamp_of
from .settings import ServerSettings

T = TypeVar("T")
# The cause may pass, as a lack of memory does, so a broken version is tried ever less often.
_FIRST_RETRY_S, _LAST_RETRY_S = 10, 640


@dataclass(frozen=True)
class _Fault:
    stamp: Stamp | None
    problem: str
    wait_s: float
    retry_at: float


@dataclass(frozen=True)
class _Listing:
    standing: list[int]  # the live one first
    stamps: dict[int, Stamp]  # of rolled-back versions too
    problem: str | None = None  # why the model's folder cannot be read


class Catalog:
    def __init__(self, settings: ServerSettings) -> None:
        self.live: dict[str, Served] = {}
        self._pinned: dict[tuple[str, int], Served] = {}
        self._pinning: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[Served] = set()  # until their last request ends
        self._faults: dict[tuple[str, int], _Fault] = {}  # version 0 is the model's own folder
        self._listings: dict[str, _Listing] = {}
        self._settings, self._repository = settings, Repository(settings.repository)
        self._changing = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        # One load at a time bounds the memory that a change takes.
        self._loader = ThreadPoolExecutor(1, "maskwell-load", None if settings.triton else give_way)

    @property
    def broken(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "version": version or None, "problem": fault.problem}
            for (name, version), fault in sorted(self._faults.items(), reverse=True)
        ]

    async def start(self) -> None:
        await self.refresh()
        self._watching = asyncio.create_task(self._watch())

    async def take(self, wanted: str) -> Served:
        """NAME or NAME:VERSION, held until the current call ends."""
        name, version = split_version(wanted)
        while not (model := self._loaded(name, version)):
            if version is None or name not in self._listings:
                raise self._missing(name)
            if not (loading := self._pinning.get(wanted)):
                loading = self._pinning[wanted] = asyncio.create_task(self._pin(name, version))
                loading.add_done_callback(partial(self._end_pinning, wanted))
            await asyncio.shield(loading)  # a load cannot be stopped halfway
        if version is not None:
            model.pinned_at = time.monotonic()
        call = current_call()
        call.model, call.version = name, str(model.version)
        model.users += 1
        call.at_end.append(lambda: self._release(model))
        return model

    async def refresh(self) -> None:
        async with self._changing:
            self._listings = await asyncio.to_thread(self._list)
            for name in self.live.keys() - self._listings.keys():
                self._retire(self.live.pop(name))
                log("model_removed", model=name)
            for name, listing in self._listings.items():
                self._faults.pop((name, 0), None)
                if listing.problem:
                    self._faults[name, 0] = _Fault(None, listing.problem, 0, 0)
                else:
                    await self._follow(name, listing)
            self._forget_the_past()

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for model in (*self.live.values(), *self._pinned.values(), *self._leaving):
            self._loader.submit(model.close)
        self.live, self._pinned, self._leaving = {}, {}, set()
        await asyncio.to_thread(self._loader.shutdown)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._settings.watch_every_s)
            try:
                await self.refresh()
            except Exception as error:  # such as a disk that is away: what is loaded keeps serving
                log("repository_unreadable", logging.WARNING, problem=str(error))

    def _list(self) -> dict[str, _Listing]:
        if self.live and not self._repository.root.is_dir():
            raise ModelError(f"{self._repository.root} is gone")
        listings = {}
        for name in self._repository.names():
            try:
                versions, folder = self._repository.versions(name), self._repository.root / name
                stamps = {version: stamp_of(folder / str(version)) for version in versions}
                standing = [each for each in self._repository.standing(name) if each in stamps]
                listings[name] = _Listing(standing, stamps)
            except (MaskwellError, OSError) as error:
                listings[name] = _Listing([], {}, str(error))
        return listings

    async def _follow(self, name: str, listing: _Listing) -> None:
        """Serve the first standing version that works. If none does, keep what there is."""
        for version in listing.standing:
            current, stamp = self.live.get(name), listing.stamps[version]
            model = self._loaded(name, version)
            if not model or model.stamp != stamp:
                model = None
                with suppress(ModelError):
                    model = await self._open(name, version, stamp)
            if not model:
                if current and current.version == version and not current.pipeline.problem:
                    return  # its files are being rewritten, and what was loaded still works
                continue
            problem, is_refused = model.pipeline.problem, model.pipeline.is_refused
            if problem and is_refused:
                self._note_fault(name, version, stamp, problem)
            elif not problem:
                self._faults.pop((name, version), None)
            # At the start, a model that Triton lacks is listed, and keeps the server unready.
            if model is not current and not (problem and (current or self._watching)):
                self._switch_to(model)
            elif model is not current and model is not self._pinned.get((name, version)):
                self._retire(model)
            if not is_refused:  # while Triton is down, no other version would fare better
                return

    def _switch_to(self, model: Served) -> None:
        stale = self._pinned.pop((model.name, model.version), None)
        if stale and stale is not model:
            self._retire(stale)
        if previous := self.live.get(model.name):
            if previous.version == model.version:
                self._retire(previous)
            else:  # where it stays only if callers have been asking for its number
                self._pinned[previous.name, previous.version] = previous
        self.live = dict(sorted({**self.live, model.name: model}.items()))
        runner = {"runner": model.pipeline.runner.name, "why_not_native": model.why_not_native}
        log("version_live", logging.INFO, model=model.name, version=model.version, **runner)

    async def _pin(self, name: str, version: int) -> None:
        self._stamp(name, version)  # a wrong number need not wait for a load
        async with self._changing:
            if self._loaded(name, version):
                return
            idle = [each for each in self._pinned.values() if not each.users]
            is_full = len(self._pinned) >= self._settings.max_pinned
            if is_full and not idle:
                raise OverloadedError("too many earlier versions are in use; retry shortly")
            stamp = self._stamp(name, version)
            model = await self._open(name, version, stamp)
            if problem := model.pipeline.problem:
                if model.pipeline.is_refused:
                    self._note_fault(name, version, stamp, problem)
                self._retire(model)
                raise ModelError(problem)
            if is_full:
                oldest = min(idle, key=lambda each: each.pinned_at)
                self._retire(self._pinned.pop((oldest.name, oldest.version)))
            model.pinned_at = time.monotonic()
            self._pinned[name, version] = model
            self._faults.pop((name, version), None)

    def _end_pinning(self, wanted: str, loading: asyncio.Task[None]) -> None:
        del self._pinning[wanted]
        if not loading.cancelled():
            loading.exception()  # all its callers may have left, and asyncio would log it

    async def _open(self, name: str, version: int, stamp: Stamp) -> Served:
        fault = self._faults.get((name, version))
        if fault and fault.stamp == stamp and time.monotonic() < fault.retry_at:
            current = self.live.get(name)
            # If Triton has dropped the live version, it may have been restarted for this one.
            if not (current and current.pipeline.is_refused and version > current.version):
                raise ModelError(fault.problem)
        try:
            return await self._on_loader(open_version, self._settings, name, version, stamp)
        except Exception as error:
            problem = str(error)
            if not isinstance(error, MaskwellError):
                problem = f"{name} version {version} cannot be loaded ({error!r}); export it again"
        self._note_fault(name, version, stamp, problem)
        self._loader.submit(return_memory)
        raise ModelError(problem)

    def _note_fault(self, name: str, version: int, stamp: Stamp, problem: str) -> None:
        known, wait_s = self._faults.get((name, version)), float(_FIRST_RETRY_S)
        if known and known.stamp == stamp:
            if time.monotonic() < known.retry_at:
                return
            wait_s = min(2 * known.wait_s, _LAST_RETRY_S)
        self._faults[name, version] = _Fault(stamp, problem, wait_s, time.monotonic() + wait_s)
        log("version_broken", logging.ERROR, model=name, version=version, problem=problem)

    def _forget_the_past(self) -> None:
        idle_since = time.monotonic() - self._settings.pin_idle_s
        for key, model in list(self._pinned.items()):
            if model.pinned_at < idle_since or not self._is_current(*key, model.stamp):
                self._retire(self._pinned.pop(key))
        self._faults = {k: v for k, v in self._faults.items() if self._is_current(*k, v.stamp)}
        # Only a version that should be live, and is not, needs anyone's attention.
        wanted = {(name, (x.standing or [0])[0]) for name, x in self._listings.items()}
        BROKEN_VERSIONS.set(len(wanted & self._faults.keys()))

    def _is_current(self, name: str, version: int, stamp: Stamp | None) -> bool:
        return name in self._listings and self._listings[name].stamps.get(version) == stamp

    def _stamp(self, name: str, version: int) -> Stamp:
        stamps = self._listings[name].stamps if name in self._listings else {}
        if version not in stamps:
            raise UnknownModelError(f"{name} has no version {version}; choose from {list(stamps)}")
        return stamps[version]

    def _loaded(self, name: str, version: int | None) -> Served | None:
        live = self.live.get(name)
        if version is None or (live and live.version == version):
            return live
        return self._pinned.get((name, version))

    def _missing(self, name: str) -> MaskwellError:
        if problems := [each["problem"] for each in self.broken if each["name"] == name]:
            return ModelError(problems[0])
        if name in self._listings:
            return ModelError(f"{name} is being loaded; retry shortly")
        known = ", ".join(self.live) or "none"
        return UnknownModelError(f"there is no model {quote(name)}; this server has {known}")

    def _retire(self, model: Served) -> None:
        self._leaving.add(model)
        self._free_if_unused(model)

    def _release(self, model: Served) -> None:
        model.users -= 1
        self._free_if_unused(model)

    def _free_if_unused(self, model: Served) -> None:
        if not model.users and model in self._leaving:
            self._leaving.remove(model)
            self._loader.submit(model.close)
            self._loader.submit(return_memory)

    async def _on_loader(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._loader, work, *arguments)
