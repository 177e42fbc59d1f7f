"""Every call that is particular to Linux. A port to another system replaces this package alone."""

import contextlib
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import stat
import struct
import sys
import termios
from collections.abc import Mapping, Sequence

Poller = select.epoll
PAGE_SIZE = mmap.PAGESIZE
READABLE = select.EPOLLIN
WRITABLE = select.EPOLLOUT
# Of several processes that wait on one socket, wake only one.
READABLE_BY_ONE = select.EPOLLIN | select.EPOLLEXCLUSIVE
# Programs and libraries claim SIGINT and SIGUSR*, but hardly ever a real-time signal.
CANCEL_SIGNAL = signal.SIGRTMIN + 5
SEND_NOW = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
SEND_BLOCKING = int(socket.MSG_NOSIGNAL)
RECEIVE_NOW = int(socket.MSG_DONTWAIT)

_MADV_POPULATE_READ = 22
_PACKET_BUFFER = 512 * 1024
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_NO_BYTES = bytes(4)


def packet_pair() -> tuple[socket.socket, socket.socket]:
    """Return connected sockets that deliver each packet whole, in order, to exactly one reader."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # Whatever default timeout the program has set.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PACKET_BUFFER)
    return ends


def has_unread(fd: int) -> bool:
    return fcntl.ioctl(fd, termios.FIONREAD, _NO_BYTES) != _NO_BYTES


def peek(sock: socket.socket, size: int) -> bytes:
    """Return the start of the next packet, if there is one, and leave it there."""
    try:
        return sock.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""


class Doorbell:
    """A descriptor that any thread, signal handler or finalizer can make readable."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def __del__(self, close: object = os.close) -> None:
        # Closed only when unreachable, so that a late ring never hits a reused descriptor.
        close(self.fd)  # type: ignore[operator]


def shared_memory(name: str, size: int) -> int:
    """Return a descriptor of nameless memory, which the kernel reclaims after any crash."""
    fd = os.memfd_create(name)
    os.ftruncate(fd, size)
    return fd


def next_number(fd: int) -> int:
    """Count up atomically among all who share a descriptor, by moving its file position."""
    return os.lseek(fd, 1, os.SEEK_CUR)


def local_address(node_id: str) -> str:
    """Name a node's socket for drivers. It is no file, so a crash leaves nothing behind."""
    return f"\0skate-{node_id}"


def peer_process(sock: socket.socket) -> int:
    """Return the pid at the other end of a local socket, which must be this user's."""
    pid, uid, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        raise PermissionError(f"the other end belongs to another user (uid {uid})")
    return int(pid)


def map_pages_now(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Map existing pages in one call, which is about three times faster than a fault for each."""
    with contextlib.suppress(OSError):  # Kernels before 5.14 take the faults instead.
        mapping.madvise(_MADV_POPULATE_READ, offset, size)


def give_pages_back(mapping: mmap.mmap, offset: int, size: int) -> None:
    mapping.madvise(mmap.MADV_REMOVE, offset, size)


def forbid_writes(address: int, size: int) -> None:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def watch_exit(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return os.pidfd_open(pid)


def kill_family(pid: int) -> None:
    """Kill a process and whatever it started in its process group."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-code})"


def spawn_python(
    module: str,
    env: Mapping[str, str],
    flags: Sequence[str] = (),
    log_path: str | None = None,
    python: Sequence[str] = (),
    cwd: str = "",
) -> tuple[int, int]:
    """Run `module.main(socket)` in a new interpreter and session; return its pid and the far end.

    The new session keeps a terminal's Ctrl-C away from it. `python` is the command for another
    interpreter than this one, which then needs nothing installed of what skate needs.
    """
    log_path = log_path or (None if _has_stderr() else os.devnull)
    ours, theirs = socket.socketpair()
    channel = 3 if theirs.fileno() != 3 else 4
    added = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    search_path = [*(path for path in added if path not in sys.path), *sys.path]
    set_path = "sys.path[:] = sys.argv[1:]"
    if python:
        version = sys.version_info[:2]
        set_path = (
            f"sys.version_info[:2] == {version} or sys.exit('Python ' + sys.version.split()[0] + "
            f"' is not the {version[0]}.{version[1]} that the driver has'); sys.path += sys.argv[1:]"
        )
    program = (
        f"import sys; {set_path}; del sys.argv[1:]; import socket; "
        f"from {module} import main; main(socket.socket(fileno={channel}))"
    )
    command = [
        *(python or [sys.executable]),
        *flags,
        "-c",
        program,
        *map(os.path.abspath, search_path),
    ]
    if cwd:
        command = ["env", f"--chdir={cwd}", *command]
    with ours, theirs:
        pid = os.posix_spawnp(
            command[0],
            command,
            env,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), channel),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                *([(os.POSIX_SPAWN_OPEN, 2, log_path, _APPEND, 0o600)] if log_path else []),
            ],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGCHLD,),
        )
        return pid, ours.detach()


def _has_stderr() -> bool:
    """A child that started without one would give that number to a socket, and print into it."""
    try:
        return os.get_inheritable(2)
    except OSError:
        return False


def allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def thread_count() -> int:
    """Count this process's threads, those that Python does not know included."""
    return len(os.listdir("/proc/self/task"))


def birth_of(pid: int) -> str:
    """Return what tells a process from any other with its pid; empty if it has ended."""
    try:
        with (
            open(f"/proc/{pid}/stat", "rb") as stat,
            open("/proc/sys/kernel/random/boot_id") as boot,
        ):
            fields = stat.read().rpartition(b")")[2].split()
            return "" if fields[0] in b"ZX" else f"{boot.read().strip()}/{int(fields[19])}"
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def await_readable(watch: int, timeout: float | None) -> bool:
    """Say whether a descriptor, such as one from `watch_exit`, becomes readable in time."""
    poller = select.poll()
    poller.register(watch, select.POLLIN)
    return bool(poller.poll(None if timeout is None else min(max(timeout, 0), 1e6) * 1000))


def signal_watched(watch: int, number: int) -> None:
    """Signal the process behind a descriptor from `watch_exit`, and never an heir to its pid."""
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(watch, number)


def remove_on_close(folder: str) -> tuple[int, int]:
    """Start a process that removes a folder once a descriptor closes, as it does at any death.

    Return the pid and that descriptor. It is a shell, which starts in a millisecond.
    """
    theirs, ours = os.pipe()
    try:
        command = ["sh", "-c", 'read line; command -p rm -rf "$0"', folder]
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
        return os.posix_spawn("/bin/sh", command, {}, file_actions=actions, setsid=True), ours
    finally:
        os.close(theirs)


def lock_file(fd: int) -> None:
    """Wait for the only lock on a file or folder. It lasts until the descriptor closes."""
    fcntl.flock(fd, fcntl.LOCK_EX)


def try_lock(fd: int, shared: bool) -> bool:
    """Take, or change to, a lock of that kind. A failure may lose the lock that was held."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def private_folder(parent: str, create: bool = False) -> str:
    """Return this user's folder. Anyone can take its name first, so its owner is checked."""
    folder = os.path.join(parent, f"skate-user-{os.geteuid()}")
    if create:
        os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(
            f"{folder} is not a folder that only you can use. Remove it, or set RAY_TMPDIR"
        )
    return folder
