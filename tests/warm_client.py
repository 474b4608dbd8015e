"""The process that a test launches in place of Python; see warm_python.py.

It starts hundreds of times, so it imports the built-in halves of `signal` and `socket`, which need no other module.
"""

import _signal as signal
import _socket as socket
import marshal
import os
import resource
import sys

READ_AT_START_UP = ("PYTHON", "LD_", "OMP_", "GOMP_", "MALLOC_", "LC_ALL", "LANG", "TZ")
PASSED_ON = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGWINCH]
LIMITS = [resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_CPU, resource.RLIMIT_CORE]


def start_up_variables():
    found = {name: value for name, value in os.environ.items() if name.startswith(READ_AT_START_UP)}
    for name in ("PYTHONUSERBASE", "PYTHONIOENCODING"):  # tests and commands set these to what they are anyway
        found.pop(name, None)
    return found


def open_files():
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


def needs_a_new_python(variables):
    """Whether a process that has already started would behave otherwise."""
    return (
        sys.argv[1:2] not in (["-m"], ["-c"])
        or start_up_variables() != variables
        or os.environ.get("PYTHONIOENCODING", "utf-8") != "utf-8"
        or not {0, 1, 2} <= set(open_files())
        or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        or resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    )


def main(address, variables):
    if needs_a_new_python(variables):
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    files = open_files()
    settings = {
        "arguments": sys.argv[1:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "files": files,
        "umask": os.umask(0),
        "cores": os.sched_getaffinity(0),
        "limits": {kind: resource.getrlimit(kind) for kind in LIMITS},
        "ignored": [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN],
    }
    data, rights = marshal.dumps(settings), b"".join(file.to_bytes(4, sys.byteorder) for file in files)
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # until there is a process to pass them to
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    server.sendmsg([b"%8d" % len(data)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    server.sendall(data)
    with open(server.fileno(), "rb", closefd=False) as answers:
        pid = int(answers.readline())

        def pass_on(number, _):
            try:  # noqa: SIM105 - contextlib is slow to import
                os.kill(pid, number)
            except ProcessLookupError:
                pass

        for number in PASSED_ON:
            signal.signal(number, pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
        status = int(answers.readline())
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
