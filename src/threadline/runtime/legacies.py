"""Matches each call of a retry to the same call in the run that it retries. That earlier call is its *legacy*.

At first a retry is assumed to make the same calls as the earlier run, so a call whose arguments vary is matched by its
position. Once a task has had a new outcome, it is *astray*: it may now make calls that the earlier run never reached,
and these can look just like calls of another task or of a later round of a loop. From then on a match needs stronger
evidence.

A task that inherits an earlier retry's new outcome is astray as well, but only from the calls that are older than that
retry: it may have ended before it came to them.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from threadline.core.steps import Heritage, Legacy, Step, Traits
from threadline.runtime import traits
from threadline.runtime.journal import Journal
from threadline.runtime.records import Call, digest_of
from threadline.runtime.strands import Scope

_MAY_ACT = ("tool ", "client tool ", "child ")
_Marks = frozenset[tuple[str, str]]
_Shelf = dict[str | None, Legacy]  # By idempotency key, in the order in which they began.


class _Look(NamedTuple):
    """What calls are compared by.

    `name` is the label and the arguments, and `rounds` the items of the loops around it.
    """

    name: tuple[str, str, _Marks]
    rounds: _Marks

    @classmethod
    def of(cls, label: str, digest: str, its_traits: Traits, drifting: list[str]) -> "_Look":
        rounds = frozenset(mark for mark in its_traits.items() if mark[0].startswith("for "))
        return cls(
            (label, digest, frozenset(mark for mark in its_traits.items() if mark[0] not in drifting) - rounds), rounds
        )


class Legacies:
    def __init__(self, heritage: Heritage, journal: Journal) -> None:
        self.astray_in = 0  # The last retry to make any call anew. Tasks may then share out their work differently.
        self.outcomes_left = 0
        self._journal = journal
        self._heritage = heritage
        self._all = {each.step.idempotency_key: each for each in heritage.legacies if not each.step.is_inner}
        self._looks = {key: _look_of(legacy.step) for key, legacy in self._all.items()}
        self._keyed = {legacy.step.id: legacy for legacy in reversed(self._all.values()) if legacy.step.keyed}
        self._after: dict[str | None, list[str | None]] = defaultdict(list)  # The calls that directly followed each.
        self._free: _Shelf = {}
        self._alike: dict[object, _Shelf] = defaultdict(dict)
        self._along: dict[tuple[str, str], _Shelf] = defaultdict(dict)
        self._lent: set[_Look] = set()
        self._takers: dict[str | None, str] = {}  # The strand that has taken each result while it was astray.
        self._names = Counter(look.name for look in self._looks.values())
        # How many different sets of arguments each label has.
        self._kinds = Counter(label for label, _, _ in self._names)
        self._since: dict[str, int] = {}  # The generation that added each label, or 0 if none did.
        self._marks = Counter(
            (each.step.label, *mark) for each in self._all.values() for mark in each.step.traits.items()
        )
        taken = {step.idempotency_key for step in journal.past.steps}
        for key, legacy in self._all.items():
            step = legacy.step
            self._since[step.label] = min(self._since.get(step.label, step.added_in), step.added_in)
            self._after[legacy.follows].append(key)
            if key not in taken:
                self._free[key] = self._alike[self._looks[key].name][key] = legacy
                self._along[step.label, step.strand][key] = legacy
                self.outcomes_left += legacy.fate == "keep"

    def take(self, scope: Scope, step: Step, call: Call) -> Legacy | None:
        """Returns the call's legacy, if any, and marks it as used.

        When the retry is replayed, the record says which.
        """
        if step.idempotency_key:
            legacy = self._all.get(step.idempotency_key)
        elif legacy := self._find(scope, step, call):
            key = legacy.step.idempotency_key
            del self._free[key], self._alike[self._looks[key].name][key]
            del self._along[legacy.step.label, legacy.step.strand][key]
            self.outcomes_left -= legacy.fate == "keep"
        if legacy is None:
            return None
        scope.last_legacy = legacy.step
        if _is_astray(scope, legacy) and _has_a_result(legacy.step):
            self._takers[legacy.step.idempotency_key] = scope.path
        is_keyed_step = step.keyed and not (step.digest or step.request_id)
        if is_keyed_step and _is_astray(scope, legacy) and not self._fits(legacy, call):
            return replace(legacy, fate="redo")  # Its old result came from inputs that have since changed.
        return replace(legacy, is_approved=legacy.is_approved and legacy.step.digest == step.digest)

    def is_an_addition(self, scope: Scope, step: Step) -> bool:
        """Whether a call with no legacy was inserted among the old calls by a change to the code."""
        strand, since = _strand_of(scope), self._since.get(step.label, self._heritage.generation)
        return since > 0 and any(each.step.strand == strand and each.generation < since for each in self._free.values())

    def _find(self, scope: Scope, step: Step, call: Call) -> Legacy | None:
        if step.keyed and (keyed := self._keyed.get(step.id)) and keyed.step.idempotency_key in self._free:
            if any(look.name[:2] == (keyed.step.label, keyed.step.digest) for look in self._looks_of(call)):
                return keyed
            self._check_has_not_acted(keyed, step)
            return None
        for look in self._looks_of(call):
            if twin := self._find_twin(scope, step, look):
                return twin
            self._check_was_not_taken_early(scope, step, look)
            if look in self._lent:
                self._journal.diverge(f"The retry cannot tell its calls of the {step.label} apart. Give each a key.")
        return None if step.keyed else self._find_by_place(scope, step)

    def _find_twin(self, scope: Scope, step: Step, look: _Look) -> Legacy | None:
        """Looks for the call's legacy among those with the same name and arguments."""

        def fits(key: str | None) -> bool:
            return self._looks[key].rounds == look.rounds and self._could_be(twins[key].step, step, look)

        twins, own = self._alike.get(look.name, {}), self._along.get((step.label, _strand_of(scope)), {})
        successor = next((twins[key] for key in self._successors(scope) if key in twins and fits(key)), None)
        fewer, more = sorted((twins, own), key=len)
        for key, twin in fewer.items():
            is_left_behind = twin.step.in_handler and successor and twin is not successor
            if key not in more or is_left_behind or not fits(key):
                continue
            if look.rounds or not _is_astray(scope, twin) or self._is_past_a_detour(scope, twin):
                return twin
        # Its task may have another name, because a detour's tasks shift the later names.
        if successor:
            return successor
        for key, twin in twins.items() if len(twins) == 1 else ():
            if _could_begin_with(scope, twin) and fits(key):
                return twin
        # It may have moved to another task or loop, or have been given a key.
        is_told_apart = self._names[look.name] == 1 and self._kinds[step.label] > 1
        for key, twin in itertools.chain(own.items(), twins.items()):
            if key not in twins or not self._could_be(twin.step, step, look):
                continue
            if is_told_apart or not _is_astray(self, twin) or self._telling_objects(twin.step) & step.traits.items():
                return twin
        return None

    def _is_past_a_detour(self, scope: Scope, twin: Legacy) -> bool:
        """Whether the calls that the task would skip to reach `twin` seem only to have dealt with a failure.

        One that is like its last call or this one is more likely a later round of a loop, unless it was made in a
        handler, or was a further try that failed too.
        """
        last = scope.last_legacy

        def is_detour(skipped: Step) -> bool:
            if skipped.in_handler or skipped.label not in (twin.step.label, last and last.label):
                return True
            return bool(last and skipped.exception and _look_of(skipped).name == _look_of(last).name)

        skipped = self._free.get(twin.follows)
        while skipped and is_detour(skipped.step):
            skipped = self._free.get(skipped.follows)
        return skipped is None

    def _successors(self, scope: Scope) -> list[str | None]:
        return self._after[scope.last_legacy.idempotency_key] if scope.last_legacy else []

    def _check_was_not_taken_early(self, scope: Scope, step: Step, look: _Look) -> None:
        """Fails the run if what seemed a detour was not one, so that this task has used the call's legacy already."""
        for key in self._successors(scope):
            if self._takers.get(key) == scope.path and self._looks[key] == look:
                self._journal.diverge(
                    f"The retry gave the result of this call of the {step.label} to an earlier call that looks the "
                    "same. Check what the agent did with it before you go on, and give each of those calls a key."
                )

    def _could_be(self, old: Step, step: Step, look: _Look) -> bool:
        """Compares the state of objects only where nothing else tells calls apart, as in `lambda: ship(order)`."""
        if step.keyed and old.keyed:
            return False
        return bool(look.rounds) or self._telling_objects(old) <= step.traits.items()

    def _telling_objects(self, old: Step) -> set[tuple[str, str]]:
        if self._names[self._looks[old.idempotency_key].name] == 1:
            return set()
        return {
            (name, old.traits[name]) for name in old.drifting if self._marks[old.label, name, old.traits[name]] == 1
        }

    def _find_by_place(self, scope: Scope, step: Step) -> Legacy | None:
        """Matches by position a call whose arguments vary, as a timestamp does."""
        line = self._along.get((step.label, _strand_of(scope)), {})
        nearest = next((each for each in line.values() if not each.step.keyed), None)
        if nearest is None or _is_astray(scope, nearest):
            return None
        old = self._looks[nearest.step.idempotency_key]
        agreeing = step.traits.items() & nearest.step.traits.items()
        is_alone = self._kinds[step.label] == 1 and self._names[old.name] == 1
        is_singled_out = not is_alone and any(self._marks[step.label, *mark] == 1 for mark in agreeing)
        is_in_place = old.rounds == _look_of(step).rounds and (is_alone or not _is_astray(self, nearest))
        if not (is_singled_out or is_in_place):
            return None
        if nearest.step.digest != step.digest:
            self._check_has_not_acted(nearest, step)
            return None
        if old != _look_of(step):
            self._lent.add(old)
        return nearest

    def _check_has_not_acted(self, legacy: Legacy, step: Step) -> None:
        old = legacy.step
        has_acted = legacy.fate == "unknown" or old.child_run_id or (legacy.fate == "keep" and not legacy.is_denied)
        if has_acted and old.label == step.label and step.label.startswith(_MAY_ACT):
            self._journal.diverge(f"The retry came to the {step.label} with other arguments than it has been run with.")

    def _fits(self, legacy: Legacy, call: Call) -> bool:
        return any(look.name == _look_of(legacy.step).name for look in self._looks_of(call))

    def _looks_of(self, call: Call) -> Iterator[_Look]:
        """Yields the call's look. If its arguments contain the run's id, also yields it with each earlier run's id."""
        drifting = traits.drifting(call.values)
        yield _Look.of(call.label, call.digest, call.traits, drifting)
        own_id, arguments = self._journal.run_id, msgspec.json.encode(call.arguments).decode()
        texts = {name: value for name, value in call.values.items() if type(value) is str and own_id in value}
        for run_id in self._heritage.run_ids if texts or own_id in arguments else ():
            digest = digest_of(msgspec.json.decode(arguments.replace(own_id, run_id))) or call.digest
            renamed = {name: traits.digest(text.replace(own_id, run_id)) for name, text in texts.items()}
            yield _Look.of(call.label, digest, call.traits | renamed, drifting)


def _is_astray(tasks: Scope | Legacies, legacy: Legacy) -> bool:
    return tasks.astray_in > legacy.generation


def _could_begin_with(scope: Scope, legacy: Legacy) -> bool:
    """Whether `legacy` began a sibling of this new task. A sibling of another name that runs again keeps its own."""
    if scope.last_legacy or legacy.follows or not (scope.parent and _is_astray(scope.parent, legacy)):
        return False
    parent, _, old = legacy.step.strand.rpartition("/")
    is_namesake = old.partition("#")[0] == scope.path.rpartition("/")[2].partition("#")[0]
    is_spoken_for = not is_namesake and f"{scope.parent.path}/{old}" in scope.strands.paths
    return parent == _strand_of(scope.parent) and not is_spoken_for


def _has_a_result(step: Step) -> bool:
    """A request's answer is not in its step's record."""
    return step.result is not None or bool(step.exception) or (bool(step.request_id) and step.label != "sleep")


def _look_of(step: Step) -> _Look:
    return _Look.of(step.label, step.digest, step.traits, step.drifting)


def _strand_of(scope: Scope) -> str:
    """The name of the earlier run's strand that this task is following."""
    return scope.last_legacy.strand if scope.last_legacy else scope.path
