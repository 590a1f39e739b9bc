"""Starts workers in milliseconds, by forking them from a process that has imported the framework.

The launcher runs this file as a stand-in for each worker. That hands its streams and environment
to the server, passes on SIGTERM, and ends as the worker does. The worker dies with its stand-in.
"""

import marshal
import os
import signal
import socket
import sys


def stand_in(address, module):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(address)
    env = {**os.environ, "TEST_STAND_IN": str(os.getpid())}
    socket.send_fds(link, [marshal.dumps((module, env))], [0, 1, 2])
    signal.signal(signal.SIGTERM, lambda *_: link.send(b"SIGTERM"))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    code = int(link.recv(16))
    if code < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def work(module, env):
    import atexit
    import runpy

    os.environ.clear()
    os.environ.update(env)
    code = 0
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as error:
        code = error.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    os._exit(code)  # Python would take a second to take a framework apart


def serve(descriptor, modules):
    import contextlib
    import gc
    import importlib
    import select

    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    listener, links, ends = socket.socket(fileno=descriptor), {}, {}
    while 0 not in (ready := select.select([0, listener, *links, *ends], [], [])[0]):
        if ready[0] in ends:
            link, pid = ends.pop(ready[0])
            links.pop(link, None)
            os.close(ready[0])
            with link, contextlib.suppress(OSError):
                link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        elif ready[0] in links:
            with contextlib.suppress(OSError):
                if ready[0].recv(16):
                    os.kill(links[ready[0]], signal.SIGTERM)
                    continue
            os.kill(links.pop(ready[0]), signal.SIGKILL)
        else:
            link = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(link, 1 << 20, 3)
            if not request:
                link.close()
                continue
            if not (pid := os.fork()):
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                for inherited in [listener, link, *(each for each, _ in ends.values())]:
                    inherited.close()
                for inherited in [*streams, *ends]:
                    os.close(inherited)
                work(*marshal.loads(request))
            for stream in streams:
                os.close(stream)
            links[link], ends[os.pidfd_open(pid)] = pid, (link, pid)
    for pid in links.values():
        os.kill(pid, signal.SIGKILL)


class Server:
    """Its `command(module)` is what to give the launcher."""

    def __init__(self, *modules, env=()):
        # A PyTorch optimizer imports the compiler.
        self._modules, self._env = modules or ("torch._dynamo", "hvdp.torch"), dict(env)

    def __enter__(self):
        import subprocess
        import tempfile

        self._folder = tempfile.TemporaryDirectory()
        self._address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self._address)
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(listener.fileno()), *self._modules],
                cwd=os.path.dirname(__file__) + "/../..",
                env={**os.environ, "OMP_NUM_THREADS": "1", **self._env},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        self.pid = self._process.pid
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._folder.cleanup()

    def command(self, module):
        return [sys.executable, "-I", "-S", __file__, self._address, module]


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:]) if sys.argv[1].isdigit() else stand_in(*sys.argv[1:])
