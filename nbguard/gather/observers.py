"""Every observer, sorted so that each comes after those that it needs."""

from graphlib import TopologicalSorter

from nbguard.gather.after_error import BadSampleObserver, CulpritObserver, GpuErrorObserver
from nbguard.gather.blocks import BlockObserver
from nbguard.gather.cell_thread import CellObserver
from nbguard.gather.collectives import PlaceObserver
from nbguard.gather.disks import DiskObserver
from nbguard.gather.gpu_waits import GpuWaitObserver
from nbguard.gather.gpus import GpuObserver
from nbguard.gather.growth import GrowthObserver
from nbguard.gather.host import HostObserver
from nbguard.gather.loaders import LoadersObserver
from nbguard.gather.lock_files import LockObserver
from nbguard.gather.losses import LossObserver
from nbguard.gather.observer import Observer
from nbguard.gather.ranks import RankObserver
from nbguard.gather.scripts import ScriptObserver
from nbguard.gather.sockets import SocketObserver
from nbguard.gather.stderr_forwarder import StderrForwarder
from nbguard.gather.whereabouts import WhereaboutsObserver
from nbguard.gather.worker_groups import WorkerGroupObserver

_ALL: list[type[Observer]] = [
    BadSampleObserver,
    BlockObserver,
    CellObserver,
    CulpritObserver,
    DiskObserver,
    GpuErrorObserver,
    GpuObserver,
    GpuWaitObserver,
    GrowthObserver,
    HostObserver,
    LoadersObserver,
    LockObserver,
    LossObserver,
    PlaceObserver,
    RankObserver,
    ScriptObserver,
    SocketObserver,
    StderrForwarder,
    WhereaboutsObserver,
    WorkerGroupObserver,
]
OBSERVERS = list(TopologicalSorter({observer: observer.needs for observer in _ALL}).static_order())
