"""Every observer. Each may use the evidence of those before it."""

from nbguard.gather.after_error import BadSampleObserver, CulpritObserver, GpuErrorObserver
from nbguard.gather.blocks import BlockObserver
from nbguard.gather.cell_thread import CellObserver
from nbguard.gather.collectives import PlaceObserver
from nbguard.gather.crews import CrewObserver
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

OBSERVERS: list[type[Observer]] = [
    LoadersObserver,
    RankObserver,
    CrewObserver,
    ScriptObserver,
    LockObserver,
    CellObserver,
    WhereaboutsObserver,
    BlockObserver,
    GpuObserver,
    GpuWaitObserver,
    HostObserver,
    GrowthObserver,
    DiskObserver,
    LossObserver,
    PlaceObserver,
    SocketObserver,
    StderrForwarder,
    GpuErrorObserver,
    BadSampleObserver,
    CulpritObserver,
]
