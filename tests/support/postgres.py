"""A private PostgreSQL cluster and PgBouncer, started from whatever binaries this machine has."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.servers import free_port

# Neither program will run as root.
_AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}
_schemas = itertools.count(1)


class Missing(Exception):
    pass


def find_program(program):
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    if path := shutil.which(program, path=os.pathsep.join(folders)):
        return path
    raise Missing(f"{program} is not installed: `apt-get install postgresql pgbouncer`, or `brew install` them.")


def _wait(is_ready, process):
    """Returns false if the process exits first."""
    deadline = time.monotonic() + 60
    while not is_ready():
        if process.poll() is not None:
            return False
        assert time.monotonic() < deadline, "The service did not start."
        time.sleep(0.02)
    return True


class Cluster:
    def __init__(self, *initdb_options):
        self._initdb = find_program("initdb")
        self.folder = Path(tempfile.mkdtemp(prefix="threadline-postgres-"))
        self.port = free_port()
        self.data = self.folder / "data"
        self.environment = {}
        self._process = None
        if _AS_USER:
            shutil.chown(self.folder, _AS_USER["user"])
        options = ["--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C"]
        self._run([self._initdb, *options, *initdb_options, self.data]).wait()

    @property
    def pid(self):
        return self._process.pid

    def run_tool(self, program, *arguments):
        """The output of a client program, such as psql."""
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "test", "-d", "dbname=postgres"]
        command = [find_program(program), *address, *arguments]
        as_user = _AS_USER if program == "pg_basebackup" else {}  # The server must own its copy.
        done = subprocess.run(command, capture_output=True, text=True, **as_user)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def new_url(self, port=None):
        """A schema of its own is as good as a database, and much quicker to make."""
        return f"postgresql://test@127.0.0.1:{port or self.port}/postgres?schema=test_{next(_schemas)}"

    def start(self, *options):
        self._process = self.launch(self.data, self.port, *options)

    def launch(self, data, port, *options):
        """Returns a server's process, once it takes connections."""
        address = ["-p", str(port), "-k", "", "-h", "127.0.0.1"]
        process = self._run([find_program("postgres"), "-D", data, *address, *options])
        assert self.becomes_ready(process, port), "PostgreSQL exited."
        return process

    def becomes_ready(self, process, port):
        ask = [find_program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "test", "-d", "postgres"]
        return _wait(lambda: subprocess.run(ask).returncode == 0, process)

    def crash(self):
        """Its next start has to recover from the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def remove(self):
        if self._process and self._process.poll() is None:
            self.crash()
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def pooler(self):
        """Yields the port of a PgBouncer in transaction mode, with fewer sessions than it has clients."""
        port = free_port()
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        process = self._run([find_program("pgbouncer"), "pgbouncer.ini"])

        def accepts():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            assert _wait(accepts, process), "PgBouncer exited."
            yield port
        finally:
            process.kill()
            process.wait()

    def _run(self, command):
        environment = os.environ | self.environment
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, env=environment, **_AS_USER)
