"""Two jobs make random calls on a server that also stops and crashes. It must always hold what a dictionary does.

Training is SGD with a rate and a momentum of 1 on whole numbers, so it is exact, and a lost or doubled gradient, step
or state shows. Large tables take 1 MiB for each array and the server has 4.5, so many calls fit only in place.
"""

import contextlib
import copy
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from lossd.client import (
    AlreadyExists,
    Conflict,
    DeadlineExceeded,
    InvalidArgument,
    LossdError,
    NotFound,
    StorageError,
    TooLarge,
    Uniform,
    connect,
)

from .servers import Server, eventually

ROWS, LARGE_ROWS, LIMIT = 4, 2**16, 4.5 * 2**20
SGD = {"algorithm": "sgd", "lr": 1, "momentum": 1}
_ids = itertools.count(1)


@dataclass
class Table:
    """Only its first ROWS rows ever differ from `fill`."""

    rows: int
    fill: int
    value: np.ndarray
    momentum: np.ndarray | None = None
    steps: int = 0
    gradient: np.ndarray | None = None
    incarnation: int = field(default_factory=lambda: next(_ids))
    lineage: int = field(default_factory=lambda: next(_ids))  # unlike the incarnation, it outlasts a restart
    life: int = 0  # of the server, in which it last changed
    is_restored: bool = False
    trainer: int | None = None  # a client
    writer: int | None = None  # the handle that has added to its gradient
    saved_in: set | None = None
    was_restarted: bool = False  # which keeps the memory of its state
    gradient_bytes: int = 0  # as last seen, since the server chooses how much room it keeps
    is_drawn: bool = False
    revisions: list = field(default_factory=lambda: [next(_ids), None])  # of its values and of its state
    last_writes: list = field(default_factory=lambda: [None, None])  # that gave those

    def nbytes(self, *, stepped=False):
        return (
            4096
            + 16 * self.rows * (1 + (stepped or self.was_restarted or self.momentum is not None))
            + self.gradient_bytes
        )

    def with_state(self, momentum, steps):
        was_restarted = self.was_restarted and self.momentum is None
        return replace(self, momentum=copy.copy(momentum), steps=steps, was_restarted=was_restarted)

    def take_state(self, other):
        self.momentum, self.steps, self.was_restarted = other.momentum, other.steps, other.was_restarted

    def reloaded(self, **changes):
        changes |= {"is_drawn": self.is_drawn, "revisions": self.revisions.copy()}
        return Table(self.rows, self.fill, self.value.copy(), copy.copy(self.momentum), self.steps, **changes)


@dataclass
class Held:
    """A handle, and what it was given for."""

    handle: object
    incarnation: int
    life: int
    id: int = field(default_factory=lambda: next(_ids))


class Job:
    def __init__(self, client, names):
        self.client, self.names, self.id = client, names, next(_ids)
        self.held = {}
        self.seen = {}  # the life in which it saw each name, and the lineage if it loaded or trained that


class History:
    """With an even seed the server has a name. `sockets` is a folder with a short path."""

    shards = 1
    longest_hurry = 0.004  # in seconds, about as long as a call takes

    def __init__(self, seed, folder, sockets):
        self.rng, self.folder, self.is_named = random.Random(seed), folder, seed % 2 == 0
        self.addresses, self.outcomes = [f"unix:{sockets}/{index}" for index in range(self.shards)], Counter()
        self.tables, self.checkpoints, self.damaged = {}, {}, set()
        self.lives, self.at_last_stop, self.deleted = [], ({}, []), set()
        self.start()
        self.jobs = [Job(self.connect(), names) for names in ("ab", "cd")]
        self.observer = connect(shards=self.addresses, timeout=60)

    def close(self):
        for client in self.observer, *[job.client for job in self.jobs]:
            client.close()
        for server in self.servers:
            server.close()

    def connect(self):
        return connect(shards=self.addresses, timeout=60)

    def new_server(self, index, *flags):
        own = "--listen", self.addresses[index], "--state-dir", self.folder, "--memory-limit", int(LIMIT / self.shards)
        return Server(*own, *["--name", "named"] * self.is_named, *flags)

    def start(self, running=()):
        """All servers after those that are running."""
        self.servers = [*running, *map(self.new_server, range(len(running), self.shards))]
        for server in self.servers[len(running) :]:
            server.__enter__()
        tables, lives = self.at_last_stop
        self.tables = {
            name: each.reloaded(life=each.life, lineage=each.lineage, is_restored=True) for name, each in tables.items()
        }
        self.lives, self.deleted = [*lives, next(_ids)], set()

    def run(self, length, restarts):
        calls = {self.put: 6, self.attach: 3, self.accumulate: 14, self.step: 12, self.skip: 2, self.read: 4}
        calls |= {self.save: 5, self.load: 5, self.delete: 1, self.damage: 0.5, self.leave: 1}
        calls |= {self.write: 4, self.assign: 3, self.set_state: 3, self.restore: 4, self.resize: 3}
        restart_at = set(self.rng.sample(range(20, length), restarts))
        kinds = itertools.cycle([self.stop, self.kill, self.kill, self.stop])
        for count in range(length):
            job = self.rng.choice(self.jobs)
            (call,) = [next(kinds)] if count in restart_at else self.rng.choices(list(calls), list(calls.values()))
            self.doing = call.__name__
            call(job, self.rng.choice(job.names))
            self.check(f"after call {count}, {self.doing}")
        expected = sum(each.nbytes() + 4096 * (self.shards - 1) for each in self.tables.values())
        assert sum(each.metric("lossd_resident_bytes") for each in self.servers) == expected

    def check(self, where):
        handles = self.observer.list_parameters()
        assert {name: each.steps for name, each in handles.items()} == {
            name: each.steps for name, each in self.tables.items()
        }, where
        for name, table in self.tables.items():
            self.check_value(self.observer.get(name), table, where)
            if self.doing in ("set_state", "restore", "resize"):  # otherwise the next step shows it
                self.check_state(self.observer.get_optimizer_state(name).arrays.get("momentum_buffer"), table, where)
            table.gradient_bytes += handles[name].nbytes + 4096 - table.nbytes()
            assert (table.gradient is not None) * 40 <= table.gradient_bytes <= 100 * ROWS * self.shards, where
        assert self.observer.list_checkpoints().keys() == self.checkpoints.keys(), where

    def check_value(self, array, table, where=""):
        assert array.shape == (table.rows, 2), where
        assert (array[:ROWS] == table.value).all(), where
        assert (array[ROWS:] == table.fill).all(), where

    def check_state(self, momentum, table, where):
        assert (momentum is None) == (table.momentum is None), where
        assert momentum is None or ((momentum[:ROWS] == table.momentum).all() and not momentum[ROWS:].any()), where

    def expect(self, error, call, *arguments, **options):
        """The call's result, or None if it has raised the error that the model foretold."""
        self.outcomes[self.doing, error and error.__name__] += 1
        if error is None:
            return call(*arguments, **options) or True
        with pytest.raises(error):
            call(*arguments, **options)
        return None

    def in_a_hurry(self, call, *arguments, **options):
        """With a deadline that falls at any moment of the call. Returns once the server is done with it."""
        try:
            return call(*arguments, **options, timeout=self.rng.uniform(0, self.longest_hurry)) or True
        except DeadlineExceeded:
            self.outcomes[self.doing, "timeout"] += 1
            time.sleep(0.1)
            self.observer.delete_checkpoint("which waits for saves and loads")
            return None

    def fits(self, **changed):
        return sum(each.nbytes() for each in (self.tables | changed).values()) <= LIMIT

    def hold(self, job, name, handle):
        job.held[name] = Held(handle, self.tables[name].incarnation, self.tables[name].life)

    def put(self, job, name):
        name = self.rng.choice("abcd") if self.rng.random() < 0.1 else name
        rows, fill, exists = (
            self.rng.choice([ROWS, LARGE_ROWS]),
            self.rng.randrange(9),
            self.rng.choice(["error", "replace"]),
        )
        table, kind = Table(rows, fill, np.full((ROWS, 2), float(fill)), life=self.lives[-1]), self.rng.randrange(4)
        value = Uniform((rows, 2), fill, fill, dtype="float64") if kind == 0 else np.full((rows, 2), float(fill))
        table.is_drawn = kind == 0
        error = AlreadyExists if exists == "error" and name in self.tables else None
        error = error or (None if self.fits(**{name: table}) else TooLarge)
        options = {"trainable": True, "exists": exists}
        if kind == 1 and not error:
            error, options["progress"] = ZeroDivisionError, lambda done, total: 1 / (total - done)
        if handle := self.expect(error, job.client.put, name, value, **options):
            self.tables[name], job.seen[name] = table, (table.life, None)
            if name in job.names:
                self.hold(job, name, handle)

    def attach(self, job, name):
        """It takes over from a job that has left a gradient."""
        if (table := self.tables.get(name)) and table.gradient is not None:
            like = Uniform((table.rows, 2), dtype="float64")
            handle = job.client.put(name, like, trainable=True, exists="take_over")
            table.incarnation, table.gradient, table.writer, table.trainer = next(_ids), None, None, None
            table.lineage = next(_ids)
            job.seen[name] = table.life, table.lineage if table.steps or handle.ticket(0).round else None
        elif handle := self.expect(None if table else NotFound, job.client.attach, name):
            life, trained = job.seen.get(name, (table.life, None))
            job.seen[name] = life, trained if trained == table.lineage else None
        if handle:
            self.hold(job, name, handle)

    def refusal_to_read(self, name, held):
        if (table := self.tables.get(name)) is None:
            return NotFound
        return Conflict if table.is_restored and held.life not in self.lives else None

    def refusal_to_train(self, name, held):
        if (table := self.tables.get(name)) is None:
            return NotFound
        return Conflict if held.incarnation != table.incarnation or table.writer not in (None, held.id) else None

    def read(self, job, name):
        if held := job.held.get(name):
            if error := self.refusal_to_read(name, held):
                self.expect(error, job.client.get, held.handle)
            else:
                self.check_value(job.client.get(held.handle), table := self.tables[name])
                held.life = table.life if held.incarnation == table.incarnation else held.life

    def edit(self, job, name, part, write, call, *arguments, changed=None, error=None, revision=0, builds_on=False):
        """Whether it changes the table's values (part 0) or its state, to what takes the memory of `changed`."""
        table, held = self.tables[name], job.held[name]
        is_moot = write == table.last_writes[part] or revision == table.revisions[part]
        if builds_on and self.refusal_to_read(name, held):
            error = Conflict
        elif is_moot:
            error = None
        elif part == 0 and table.gradient is not None:
            error = Conflict
        elif error is not InvalidArgument and changed and not self.fits(**{name: changed}):
            error = TooLarge
        if not error and self.rng.random() < 0.2:
            if not self.in_a_hurry(call, held.handle, *arguments):
                return False
        elif not self.expect(error, call, held.handle, *arguments):
            return False
        if not is_moot:
            table.revisions[part], table.last_writes[part] = next(_ids) if revision == 0 else revision, write
            table.life, table.saved_in = self.lives[-1], set()
        held.life, job.seen[name] = table.life, (table.life, job.seen.get(name, (0, None))[1])
        return not is_moot

    def editable(self, job, name):
        return name in job.held and self.tables.get(name)

    def write(self, job, name):
        row, value = self.rng.randrange(ROWS), float(self.rng.randrange(2))
        if (table := self.editable(job, name)) and self.edit(
            job, name, 0, (row, value), job.client.write, [row], [[value] * 2], builds_on=True
        ):
            table.value[row] = value

    def assign(self, job, name):
        if table := self.editable(job, name):
            fill, is_drawn = self.rng.randrange(2), self.rng.random() < 0.5
            value = Uniform((table.rows, 2), fill, fill) if is_drawn else np.full((table.rows, 2), float(fill))
            if self.edit(job, name, 0, (table.rows, fill, is_drawn), job.client.assign, value):
                table.value[:], table.fill, table.is_drawn = fill, fill, is_drawn

    def set_state(self, job, name):
        if table := self.editable(job, name):
            steps, momentum = self.rng.randrange(3), np.zeros((table.rows, 2))
            momentum[:ROWS] = steps
            state = ("sgd", steps, {"momentum_buffer": momentum}) if steps else ("", 0, {})
            changed = table.with_state(momentum[:ROWS] if steps else None, steps)
            write, call = (table.rows, steps), job.client.set_optimizer_state
            if self.edit(job, name, 1, write, call, state, changed=changed, revision=0 if steps else None):
                table.take_state(changed)

    def restore(self, job, name):
        whole = [each for each in sorted(self.checkpoints.keys() - self.damaged) if name in self.checkpoints[each]]
        if not (whole and (table := self.editable(job, name))):
            return
        saved, part = self.checkpoints[checkpoint := self.rng.choice(whole)][name], self.rng.randrange(2)
        changed = table.with_state(saved.momentum, saved.steps) if part else None
        is_misshapen = saved.rows != table.rows and not (part and saved.momentum is None)
        revision, arguments = saved.revisions[part], (checkpoint, ["value", "optimizer_state"][part])
        options = {"changed": changed, "revision": revision, "error": InvalidArgument if is_misshapen else None}
        if self.edit(job, name, part, [revision], job.client.restore, *arguments, **options):
            if part:
                table.take_state(changed)
            else:
                table.value, table.fill, table.is_drawn = saved.value.copy(), saved.fill, saved.is_drawn
        if table.saved_in is not None and table.revisions == saved.revisions:
            table.saved_in.add(checkpoint)

    def resize(self, job, name):
        if table := self.editable(job, name):
            rows = self.rng.choice([ROWS, LARGE_ROWS])
            options = {"changed": replace(table, rows=rows), "revision": table.revisions[0] * (rows == table.rows)}
            if self.edit(job, name, 0, rows, job.client.resize, rows, builds_on=True, **options):
                table.rows, table.fill = rows, table.fill * table.is_drawn
                if table.momentum is not None:
                    table.revisions[1], table.last_writes[1] = next(_ids), None

    def accumulate(self, job, name):
        if not (held := job.held.get(name)):
            return
        row, upstream = self.rng.randrange(ROWS), [[float(self.rng.randrange(1, 9))] * 2]
        error = self.refusal_to_train(name, held)
        if self.expect(error, job.client.accumulate, "embedding", upstream, input=[row], weight=held.handle):
            table = self.tables[name]
            table.gradient = np.zeros((ROWS, 2)) if table.gradient is None else table.gradient
            table.gradient[row] += upstream[0]
            table.writer, table.trainer = held.id, job.id

    def step(self, job, name):
        restart = self.rng.random() < 0.1
        for table in self.end_round(job, job.client.step, grows=True, restart=restart, **SGD):
            if restart:
                table.was_restarted |= table.momentum is not None
                table.momentum, table.steps, table.revisions[1], table.last_writes[1] = None, 0, None, None
            if table.gradient is not None:
                table.momentum = table.gradient + (0 if table.momentum is None else table.momentum)
                table.value, table.steps = table.value - table.momentum, table.steps + 1
                table.life, table.saved_in = self.lives[-1], set()
                table.revisions, table.last_writes = [next(_ids), next(_ids)], [None, None]

    def skip(self, job, name):
        list(self.end_round(job, job.client.skip, grows=False))

    def end_round(self, job, call, *, grows, **options):
        """Yields the tables, if the call has its effect."""
        if not (names := self.rng.sample(sorted(job.held), self.rng.randint(min(1, len(job.held)), len(job.held)))):
            return
        errors = {self.refusal_to_train(name, job.held[name]) for name in names}
        error, handles = (
            next((each for each in (NotFound, Conflict) if each in errors), None),
            [job.held[name].handle for name in names],
        )
        if not error:
            for name in names:
                self.tables[name].writer, self.tables[name].trainer = job.held[name].id, job.id
            grown = [
                each.nbytes(stepped=grows and name in names and each.gradient is not None)
                for name, each in self.tables.items()
            ]
            error = TooLarge if sum(grown) > LIMIT else None
        if not error and self.rng.random() < 0.3:
            if not (self.in_a_hurry(call, handles, **options) or job.client.settle(handles)):
                if self.shards == 1 or grown == [each.nbytes() for each in self.tables.values()]:
                    self.make_rounds_certain(job, names)
                    return
                call(handles, **options)  # since the shards that had prepared it keep memory for its state
        elif not self.expect(error, call, handles, **options):
            return
        for name in names:
            yield (table := self.tables[name])
            table.gradient, table.writer, job.held[name].life = None, None, table.life
            job.seen[name] = table.life, table.lineage

    def make_rounds_certain(self, job, names):
        """A step that timed out may have reached the server or not, and so have made the job its tables' trainer."""
        for name in names:
            job.client.scale({job.held[name].handle: 1})

    def save(self, job, name):
        checkpoint = self.rng.choice("xy")
        is_stale = any(
            life not in self.lives
            or trained not in (None, *self.deleted, name in self.tables and self.tables[name].lineage)
            for name, (life, trained) in job.seen.items()
        )
        error = NotFound if not self.tables else Conflict if is_stale else None
        before = self.files_of(checkpoint)
        is_late = not error and self.rng.random() < 0.2 and not self.in_a_hurry(job.client.save, checkpoint)
        if is_late and before == self.files_of(checkpoint):
            return
        if self.expect(error, job.client.save, checkpoint):
            self.record_checkpoint(checkpoint)
            job.seen = {name: (each.life, job.seen.get(name, (0, None))[1]) for name, each in self.tables.items()}

    def files_of(self, checkpoint):
        paths = [each for each in self.folder.glob(f"run-/{checkpoint}.*") if each.suffix != ".unfinished"]
        return {path: path.stat().st_mtime_ns for path in sorted(paths)}

    def record_checkpoint(self, checkpoint):
        self.checkpoints[checkpoint] = {name: each.reloaded() for name, each in self.tables.items()}
        self.damaged.discard(checkpoint)
        for table in self.tables.values():
            if table.saved_in is not None:
                table.saved_in.add(checkpoint)

    def load(self, job, name):
        checkpoint = self.rng.choice(sorted({"x", *self.checkpoints}))
        saved = self.checkpoints.get(checkpoint, {})
        own = [name for name in job.names if name in saved]
        only = own if own and checkpoint not in self.damaged and self.rng.random() < 0.5 else None
        tables = {
            name: saved[name].reloaded(life=self.lives[-1], saved_in={checkpoint} if saved[name].steps else None)
            for name in only or saved
        }
        options = {"only": only, "take_over": self.rng.random() < 0.7}
        others = {each.id for each in self.jobs} - {job.id}
        if not saved:
            error = NotFound
        elif not options["take_over"] and any(
            name in self.tables and self.tables[name].trainer in others for name in tables
        ):
            error = Conflict
        else:
            error = TooLarge if not self.fits(**tables) else StorageError if checkpoint in self.damaged else None
        if not error and self.rng.random() < 0.3 and not self.in_a_hurry(job.client.load, checkpoint, **options):
            return
        if handles := self.expect(error, job.client.load, checkpoint, **options):
            self.tables |= tables
            job.seen |= {name: (each.life, each.lineage if each.steps else None) for name, each in tables.items()}
            for name in own:
                self.hold(job, name, handles[name])

    def delete(self, job, name):
        table = self.tables.pop(name, None)
        assert job.client.delete(name) == (table is not None)
        if table and table.trainer == job.id:
            self.deleted.add(table.lineage)
        job.seen.pop(name, None)

    def damage(self, job, name):
        if whole := sorted(self.checkpoints.keys() - self.damaged):
            self.damaged.add(checkpoint := self.rng.choice(whole))
            path = self.rng.choice(list(self.files_of(checkpoint)))
            path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))

    def leave(self, job, name):
        job.client.close()
        self.jobs[self.jobs.index(job)] = Job(self.connect(), job.names)

    def stop(self, job, name):
        for server in self.servers:
            server.process.terminate()
        assert {server.exit_status() for server in self.servers} == {0}
        if self.is_named:
            self.at_last_stop = self.tables, self.lives
        elif any(each.saved_in == set() for each in self.tables.values()):
            self.record_checkpoint(self.servers[0].log().split(".load('")[1].split("'")[0])
        self.restart()

    def kill(self, job, name):
        self.restart()

    def restart(self, kept=0):
        """All servers after the first `kept`."""
        self.outcomes[self.doing, None] += 1
        for server in self.servers[kept:]:
            self.end(server)
        self.start(self.servers[:kept])
        for client in self.observer, *[job.client for job in self.jobs]:
            eventually(lambda client=client: not isinstance(client.futures.is_serving().exception(), LossdError))

    def end(self, server):
        assert "the server failed" not in server.log()
        server.close()


def check_short(kind, seed, tmp_path_factory, length, restarts):
    edits = "write", "assign", "set_state", "restore", "resize"
    outcomes = _outcomes(kind, seed, tmp_path_factory, length, restarts)
    assert {(call, None) for call in ("put", "accumulate", "step", "save", "load", *edits)} <= outcomes.keys()


def check_long(kind, seed, tmp_path_factory):
    outcomes = _outcomes(kind, seed, tmp_path_factory, length=3000, restarts=24)
    print(sorted(outcomes.items(), key=str))
    assert {"Conflict", "TooLarge", "StorageError", "NotFound", "timeout"} <= {outcome for _, outcome in outcomes}


def _outcomes(kind, seed, tmp_path_factory, length, restarts):
    with contextlib.closing(kind(seed, tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("s"))) as history:
        history.run(length, restarts)
    return history.outcomes
