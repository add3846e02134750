"""The cheap path for a loop that repeats itself.

While the observer is awake, the loop learns transitions: from one backward or step call to the next, with what became
of a few sentinel gradients in between, and the events that this stood for. Asleep, it only checks that each call is a
transition that has never led to a finding. Anything else wakes the observer, which gets the last few transitions'
events again, so the ledger stands where it would have stood and even a single slip is judged.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from threading import get_ident
from types import FrameType

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.observe import groove, private, values
from gradwatch.observe.audit import AUDIT_EVERY, Audit, Subject
from gradwatch.observe.patching import unseen
from gradwatch.observe.registry import Registry
from gradwatch.observe.sentinel import Sentinel
from gradwatch.observe.sites import Author, author, stack
from gradwatch.observe.tracking import Tracked

_FIRST_NAP = 2048
_LONGEST_NAP = 32_768
"""After so many calls the observer wakes by itself, for what no sentinel shows. Each nap is twice the last."""
_MOST_EVENTS = 8192
_MOST_SENTINELS = 8
_MOST_OWNERS = 32
_DEEPEST = 12
_TRAIL = 8
_STREAK = 6
_CHOOSERS = (Author.USER, Author.LIBRARY)
"""Those whose code decides what a pass is for."""
_REPLAYED = (
    ev.Began,
    ev.Deposited,
    ev.Ended,
    ev.Read,
    ev.Tapped,
    ev.Cleared,
    ev.Written,
    ev.Moved,
    ev.Step,
    ev.Unscaled,
    ev.Resynced,
)

Stop = dict[tuple[Hashable, tuple[object, ...]], "Transition"]
"""The known ways on from one call, by the next call and the sentinels' states."""


class Transition:
    __slots__ = ("censuses", "counted", "events", "hits", "known", "seen", "target", "updates")

    def __init__(self, target: Stop) -> None:
        self.target = target
        self.events: list[ev.Event] = []
        self.updates = self.seen = self.hits = self.counted = 0
        self.censuses: set[int] = set()
        self.known = 0
        """How many leaves had been found when it was last observed."""


class Loop:
    def __init__(self, registry: Registry, feedback: ev.Feedback) -> None:
        self.is_asleep = False
        self.updates = 0
        """The count so far, while asleep."""
        self.is_audited = False
        """Whether the latest usual call was."""
        self._registry = registry
        self._feedback = feedback
        self._sentinels: list[Sentinel] = []
        self._owners: set[object] = set()
        self._manual_age = 8
        self._stops: dict[Hashable, Stop] = {}
        self._transitions: list[Transition] = []
        self._stop: Stop | None = None
        self._arrival: tuple[Hashable, tuple[object, ...]] = None, ()
        self._events: list[ev.Event] = []
        self._trail: deque[Transition] = deque(maxlen=_TRAIL)
        self._streak = self._alarms = self._slept = self._stored = 0
        self._nap = _FIRST_NAP
        self.last_loss: Tensor | None = None
        """Of the latest pass that went by unobserved, without its graph."""
        self._thread = 0
        self._depth = range(2)
        self._odd_census: int | None = None
        self._audit = Audit(registry, feedback)
        self._groove: groove.Groove | None = None

    @property
    def is_repeating(self) -> bool:
        """Was the latest call the same as the one before it?"""
        return len(self._trail) > 1 and self._trail[-1].target is self._trail[-2].target

    @property
    def knows_arrival(self) -> bool:
        """Is the latest call one that has come this way before?"""
        return self._arrival in (self._stop or ())

    def keep(self, event: ev.Event) -> None:
        if type(event) in _REPLAYED and self._stop is not None:
            self._events.append(event)
            if len(self._events) > 1000 + 16 * len(self._registry.leaves):
                self._stop, self._events = None, []

    @unseen
    def follows(self, frame: FrameType | None, mark: int, subject: Subject) -> bool:
        """Is the loop asleep, and this call the usual next one? This is the whole cost of a settled loop.

        A call is known by `mark`, and by where `frame` and its callers stand.
        """
        if self._groove:
            self._leave_groove()
        if self._thread != get_ident() and not private.is_in_backward():
            self._registry.is_threaded |= bool(self._thread)
            self._thread = get_ident()
        if self._registry.is_threaded:
            return False
        call = mark
        for _ in self._depth:
            if frame is not None:
                call, frame = call << 20 | frame.f_lasti, frame.f_back
        with private.without_torch_function():
            self._arrival = arrival = call, tuple(map(Sentinel.sense, self._sentinels))
        transition = self._stop.get(arrival) if self.is_asleep and self._stop else None
        if transition is None or transition.seen < 2:
            return False
        is_due = self.is_audited = transition.hits % AUDIT_EVERY == AUDIT_EVERY - 1
        if (is_due or self._audit.device_check) and self._is_odd(transition, subject):
            return False
        transition.hits += 1
        self._slept += 1
        self.updates += transition.updates
        self._trail.append(transition)
        self._stop = transition.target
        return True

    def cut_groove(self, frame: FrameType, depth: int) -> groove.Follows:
        """A quicker check for the turns to come, if they are simple. `frame` will be `depth` frames above it."""
        if len(self._sentinels) == 1 and self.is_repeating and not self._audit.device_check:
            frames = enumerate(stack(frame, len(self._depth)), depth)
            callers = [(up, one.f_lasti) for up, one in frames if author(one.f_code.co_filename) in _CHOOSERS]
            self._groove = groove.cut(self._sentinels[0], self._arrival[1][0], callers, self._audit)
        return self._groove.follows if self._groove else groove.never

    def _leave_groove(self) -> None:
        left, self._groove = self._groove, None
        turns, loss = left.close() if left else (0, None)
        if turns:
            transition, self.last_loss = self._trail[-1], loss
            transition.hits += turns
            self._slept += turns
            self.updates += turns * transition.updates
            self._trail += [transition] * min(turns, _TRAIL)

    def _is_odd(self, transition: Transition, subject: Subject) -> bool:
        if self._slept >= self._nap:
            self._nap = min(2 * self._nap, _LONGEST_NAP)
            return True
        if values.is_capturing():
            return False
        if self._audit.has_bad_news():
            return True
        if not self.is_audited or (census := self._audit.census(subject)) in transition.censuses:
            return False
        self._odd_census = census
        transition.hits += 1  # past the audit, without counting as a repeat
        transition.counted += 1
        return True

    def reach_user(self, frame: FrameType | None) -> None:
        """Look far enough up the stack from now on to take in this call's two nearest lines of the user's."""
        frames = stack(frame, _DEEPEST)
        users = [depth for depth, one in enumerate(frames, 1) if author(one.f_code.co_filename) is Author.USER]
        if (depth := users[:2][-1] if users else _DEEPEST) > len(self._depth):
            self._depth = range(depth)
            self._unlearn()

    def learn(self, subject: Subject) -> bool:
        """Record the way to the call that `follows` has just seen. Tells whether the loop could sleep from here."""
        call, _ = self._arrival
        if self._feedback.alarms != self._alarms:
            self._alarms, self._streak = self._feedback.alarms, 0
            for known in self._transitions:
                known.seen = 0
        target = self._stops.setdefault(call, {})
        if self._stop is not None:
            if (transition := self._stop.get(self._arrival)) is None:
                transition = self._stop[self._arrival] = Transition(target)
                self._transitions.append(transition)
            if transition.seen and transition.known < self._registry.found:
                self._events = list(_without_newcomers(self._events, transition.known))
            transition.known = self._registry.found
            self._stored += len(self._events) - len(transition.events)
            transition.events, transition.updates = self._events, self._feedback.updates - self.updates
            transition.seen += 1
            self._streak = self._streak + 1 if transition.seen > 2 else 0
            if self._odd_census is not None and len(transition.censuses) < 256:
                transition.censuses.add(self._odd_census)
            elif transition.seen > 1 and not transition.censuses:
                transition.censuses.add(self._audit.census(subject))
        self._stop, self._events, self.updates, self._odd_census = target, [], self._feedback.updates, None
        is_full = self._stored + len(self._transitions) > _MOST_EVENTS + 64 * len(self._registry.leaves)
        if is_full or any(sentinel.ref() is None for sentinel in self._sentinels):
            self._manual_age *= 2
            self.forget()
        return self._streak >= _STREAK

    def forget(self) -> None:
        self._sentinels, self._owners = [], set()
        self._unlearn()

    def _unlearn(self) -> None:
        self._stops, self._transitions, self._stop, self._streak, self._stored = {}, [], None, 0, 0

    def post_sentinel(self, owner: object, candidates: Iterable[Tracked]) -> None:
        """Have the smallest of these watched for its owner, unless one is already."""
        if owner not in self._owners and len(self._owners) < _MOST_OWNERS and len(self._sentinels) < _MOST_SENTINELS:
            dense = [one for one in candidates if one.grad is not None and one.leaf.size and _has_version(one)]
            if dense:
                self._owners.add(owner)
                smallest = min(dense, key=lambda one: one.leaf.size)
                if all(sentinel.ref is not smallest.ref for sentinel in self._sentinels):
                    self._sentinels.append(Sentinel(smallest))
                    self._unlearn()

    def is_old_enough(self, passes: int) -> bool:
        """May a hand-updated leaf that has lasted this many passes be a sentinel?"""
        return passes >= self._manual_age

    def tally(self) -> list[ev.Skipped]:
        """What has gone by unobserved since the last tally."""
        self._leave_groove()
        skipped = []
        for transition in self._transitions:
            if times := transition.hits - transition.counted:
                skipped.append(ev.Skipped(transition.events, times, transition.updates))
                transition.counted = transition.hits
        return skipped

    def wake(self, is_at_call: bool) -> list[ev.Event]:
        """The events that bring the ledger up to now, apart from clears since the last call, which can be seen."""
        is_at_call = is_at_call or self._registry.is_threaded or get_ident() != self._thread
        events: list[ev.Event] = [*self.tally()]
        events += (ev.Skipped(transition.events, -1, transition.updates) for transition in self._trail)
        self._events = self._likely_events(is_at_call)
        recent = [event for transition in self._trail for event in transition.events] + self._events
        is_untouched = is_at_call and all(state in (None, 0, "kept", "zero") for state in self._arrival[1])
        events.append(ev.Resumed(recent, self._slept > len(self._trail), may_be_written=not is_untouched))
        self.is_asleep, self._slept, self._streak = False, 0, 0
        self._trail.clear()
        return events

    def _likely_events(self, is_at_call: bool) -> list[ev.Event]:
        call, states = self._arrival if is_at_call else (None, tuple(s.sense() for s in self._sentinels))
        ways = sorted((self._stop or {}).items(), key=lambda way: (way[0][0] == call, way[1].seen + way[1].hits))
        if not ways:
            return []
        (_, usual), transition = ways[-1]
        events = [event for event in transition.events if type(event) is not ev.Cleared]
        if any(type(now) is tuple and type(then) is tuple and then[1] > now[1] for now, then in zip(states, usual)):
            return _without_update(events)
        return events


def _without_update(events: list[ev.Event]) -> list[ev.Event]:
    """A hand-written update has not run. Each leaf's last read was its own; an earlier one may be why it has not."""
    last_reads = set(map(id, {event.leaf: event for event in events if type(event) is ev.Read}.values()))
    return [event for event in events if type(event) is not ev.Moved and id(event) not in last_reads]


def _without_newcomers(events: list[ev.Event], known: int) -> Iterator[ev.Event]:
    """Leaves that were made for one turn of the loop take no part in the next."""
    for event in events:
        if isinstance(event, ev.Deposited | ev.Step | ev.Unscaled):
            yield dataclasses.replace(event, leaves=tuple(leaf for leaf in event.leaves if leaf.serial < known))
        elif (leaf := getattr(event, "leaf", None)) is None or leaf.serial < known:
            yield event
        elif isinstance(event, ev.Read):
            yield ev.Tapped()


def _has_version(tracked: Tracked) -> bool:
    tensor = tracked.ref()
    return tensor is not None and not tensor.is_inference()
