"""Read the GPUs through NVML, the driver's monitoring library. It creates no CUDA context.

Any call may hang forever, so only a thread that nobody waits for may use this. Besides NVMLError, the
binding raises plain exceptions of several kinds. A *MIG instance* is one part of a divided GPU, and an
*Xid* is the driver's number for an error.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nbguard.model.gpu import Gpu, GpuUser, Throttle

_THROTTLES: dict[int, Throttle] = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "heat",
    0x40: "hardware heat",
    0x80: "power brake",
}
_NO_DRIVER = "No NVIDIA driver was found, so nothing is known of any GPU."
_NO_DEVICE = "The NVIDIA driver sees no GPU."
NO_GPU = (_NO_DRIVER, _NO_DEVICE)  # the reasons that an ordinary machine with no GPU gives
_REFUSALS = {
    "NVMLError_LibraryNotFound": _NO_DRIVER,
    "NVMLError_DriverNotLoaded": "The NVIDIA driver is not running, so nothing is known of any GPU.",
    "NVMLError_LibRmVersionMismatch": "The NVIDIA driver was updated, and needs a reboot before it answers.",
}
_LOST = ("NVMLError_GpuIsLost", "NVMLError_ResetRequired")
_WHOLE_GPU = 0xFFFFFFFF  # in place of a MIG instance's id
_MOST_EVENTS = 64


class NoNvml(Exception):
    """NVML cannot be used. The message is a sentence for the user."""


class _Identity(NamedTuple):
    uuid: str
    name: str


class Nvml:
    def __init__(self) -> None:
        try:
            import pynvml

            pynvml.nvmlInitWithFlags(0)
            self._count = pynvml.nvmlDeviceGetCount()
        except (ImportError, AttributeError):
            raise NoNvml(
                "The nvidia-ml-py package is missing or overwritten, so GPUs cannot be read."
            ) from None
        except Exception as error:
            raise NoNvml(
                _REFUSALS.get(type(error).__name__, f"The NVIDIA driver refuses: {error}.")
            ) from None
        if not self._count:
            raise NoNvml(_NO_DEVICE)
        self._api = pynvml
        self._lost = ""
        self._handles: dict[int, Any] = {}
        self._identities: dict[int, _Identity] = {}
        self._events = self._ask("nvmlEventSetCreate") if sys.platform == "linux" else None

    def _ask(self, name: str, *arguments: Any) -> Any:
        """Call an NVML function. Return None if it fails, and note whether the GPU is lost."""
        try:
            return getattr(self._api, name)(*arguments)
        except Exception as error:
            if type(error).__name__ in _LOST:
                self._lost = str(error)
            return None

    def _first(self, names: tuple[str, ...], *arguments: Any) -> Any:
        """Return the answer of the first of these functions that works. Drivers differ in which they have."""
        for name in names:
            value = self._ask(name, *arguments)
            if value is not None:
                return value
        return None

    def cuda_version(self) -> int | None:
        """Return the newest major version of CUDA that the driver supports, such as 12."""
        version = self._ask("nvmlSystemGetCudaDriverVersion")
        return version // 1000 if version else None

    def _handle(self, index: int) -> Any:
        """Return the GPU's handle, or None. The first time, also subscribe to its Xid events."""
        if index in self._handles:
            return self._handles[index]
        handle = self._ask("nvmlDeviceGetHandleByIndex", index)
        if not handle:
            return None
        self._handles[index] = handle
        self._identities[index] = self._identify(handle)
        xid = self._api.nvmlEventTypeXidCriticalError
        if self._events:
            supported = self._ask("nvmlDeviceGetSupportedEventTypes", handle) or 0
            if supported & xid:
                self._ask("nvmlDeviceRegisterEvents", handle, xid, self._events)
        return handle

    def _identify(self, handle: Any) -> _Identity:
        uuid = self._ask("nvmlDeviceGetUUID", handle) or ""
        name = self._ask("nvmlDeviceGetName", handle) or ""
        return _Identity(str(uuid), str(name))

    def read(self) -> Iterator[Gpu]:
        """Yield each GPU, or each of its MIG instances. `ecc_errors` is the driver's running count."""
        for index in range(self._count):
            self._lost = ""
            if (handle := self._handle(index)) is None:
                yield Gpu(index, lost=self._lost)
                continue
            instances = self._instances(handle)
            if not instances:
                uuid, name = self._identities[index]
                yield self._read(Gpu(index, uuid, name, mig=False), handle, handle)
            for instance in instances:
                uuid, name = self._identify(instance)
                yield self._read(Gpu(index, uuid, name, mig=True), handle, instance)

    def _instances(self, handle: Any) -> list[Any]:
        """Return the handles of the GPU's MIG instances."""
        is_divided, *_ = self._ask("nvmlDeviceGetMigMode", handle) or [False]
        if not is_divided:
            return []
        slots = range(self._ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
        instances = [self._ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
        return [instance for instance in instances if instance]

    def _read(self, gpu: Gpu, handle: Any, instance: Any) -> Gpu:
        ask = self._ask
        rates = ask("nvmlDeviceGetUtilizationRates", handle)
        memory = ask("nvmlDeviceGetMemoryInfo", instance)
        if not (memory and memory.total):  # unified memory reads as 0
            memory = None
        processes = ask("nvmlDeviceGetComputeRunningProcesses", instance) or []
        users = sorted((GpuUser(p.pid, p.usedGpuMemory) for p in processes), key=lambda u: -(u.memory or 0))
        reasons = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
        bits = self._first(reasons, handle) or 0
        power = ask("nvmlDeviceGetPowerUsage", handle)
        limit = ask("nvmlDeviceGetEnforcedPowerLimit", handle)
        return replace(
            gpu,
            utilisation=None if rates is None else rates.gpu,
            memory_used=None if memory is None else memory.used,
            memory_total=None if memory is None else memory.total,
            users=tuple(users),
            temperature=self._first(("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), handle, 0),
            power=None if power is None else power / 1000,
            power_limit=None if limit is None else limit / 1000,
            throttles=tuple(name for bit, name in _THROTTLES.items() if bits & bit),
            # Uncorrected, since the driver loaded. Under MIG the count includes every neighbour's.
            ecc_errors=None if gpu.mig else ask("nvmlDeviceGetTotalEccErrors", handle, 1, 0),
            lost=self._lost,
        )

    def xids(self) -> list[tuple[tuple[int, str], int]]:
        """Return the Xids since the last call, each as ((index, UUID), Xid). One with no GPU is dropped."""
        if not self._events:
            return []
        found = []
        for _ in range(_MOST_EVENTS):
            if not (event := self._ask("nvmlEventSetWait", self._events, 0)):
                break
            # A GPU that has fallen off the bus answers nothing, so it is known by its handle.
            device = ctypes.cast(event.device, ctypes.c_void_p).value
            for index, handle in self._handles.items():
                if ctypes.cast(handle, ctypes.c_void_p).value == device:
                    uuids = self._affected_uuids(index, event.gpuInstanceId)
                    found += [((index, uuid), event.eventData) for uuid in uuids]
        return found

    def _affected_uuids(self, index: int, instance_id: int) -> list[str]:
        instances = self._instances(self._handles[index])
        if not instances:
            return [self._identities[index].uuid]
        return [
            self._identify(each).uuid
            for each in instances
            if instance_id in (_WHOLE_GPU, self._ask("nvmlDeviceGetGpuInstanceId", each))
        ]


def unknowns(gpu: Gpu, in_use: bool = True) -> str:
    """Return a sentence on what is missing from a reading and the likely reason, or ""."""
    readings = {
        "utilisation": gpu.utilisation,
        "memory": gpu.memory_used,
        "this kernel's share of the memory": gpu.memory_ours if in_use else 0,
        "temperature": gpu.temperature,
        "power": gpu.power,
    }
    missing = [name for name, value in readings.items() if value is None]
    if not missing or gpu.lost:
        return ""
    if gpu.mig:
        place = " on a MIG instance"
    elif sys.platform == "win32":
        place = " under Windows' WDDM driver"
    elif "microsoft" in platform.release().lower():
        place = " under WSL2"
    else:
        hidden = in_use and gpu.memory_ours is None and not any(user.ours for user in gpu.users)
        place = " (in a container, the driver may list the host's process ids)" if hidden else ""
    return f"Unknown{place}: {', '.join(missing)}."
