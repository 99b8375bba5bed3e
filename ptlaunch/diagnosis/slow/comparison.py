"""The profile of a rank that seems late, beside that of a peer."""

import math
from collections import Counter

from ptlaunch.diagnosis.slow import evidence, profiles, stack_samples
from ptlaunch.diagnosis.slow.profiles import Place
from ptlaunch.diagnosis.slow.suspicions import LEAST_SAMPLES, LEAST_STEPS
from ptlaunch.model.frames import Frame
from ptlaunch.model.pace import Activity, Profile, Profiles

_HARDLY = 0.05
Places = dict[Place, float]


class Comparison:
    """Shares are of ordinary steps, and a difference within `sigmas` of chance counts as none."""

    def __init__(self, found: Profiles, suspect: Profile, peer: Profile, sigmas: float) -> None:
        self._found = found
        self.suspect = suspect
        self.peer = peer
        self._sigmas = sigmas
        self._own = profiles.ordinary_places(found, suspect)
        self._peers = profiles.ordinary_places(found, peer)

    @property
    def is_sound(self) -> bool:
        """The stages of a pipeline wait for each other by design."""
        pair = (self.suspect, self.peer)
        is_enough = all(one.steps >= LEAST_STEPS and profiles.ordinary_samples(one) >= LEAST_SAMPLES for one in pair)
        return is_enough and not any(one.transfers for one in pair)

    @property
    def suspect_waits_more(self) -> bool:
        """As one does that alone reads its results, and so is behind without holding anyone up."""
        return _waiting(self._own) - _waiting(self._peers) > _HARDLY

    @property
    def aside(self) -> float:
        """The share that the suspect saves or evaluates, or spends in pauses that only its own profile leaves out."""
        unmatched_pauses = max(0.0, _in_long_steps(self.suspect) - _in_long_steps(self.peer))
        return profiles.aside_share(self._found, self.suspect) + unmatched_pauses

    def in_a_loader_like_the_peers(self) -> float:
        """The suspect's extra wait for a loader that is no slower than the peer's. That is `slow-input`."""
        if not profiles.loaders_are_as_busy(self.peer, self.suspect):
            return 0.0
        return max(0.0, _share(self._own, "loading") - _share(self._peers, "loading"))

    def extra_wait(self) -> float:
        """The peer's, in calls that are known to wait."""
        return self._beyond_chance(_waiting(self._peers), _waiting(self._own))

    def extra_at_one_line(self) -> float:
        """The peer's, outside the model. With NCCL any call that reads a result may wait."""
        found = self._found
        in_the_model = {
            found.line(tally) for tally in self.peer.stacks if stack_samples.is_in_the_model(found.stack(tally))
        }
        outside = [place for place in self._peers if place[0] not in in_the_model and place[1] != "loading"]
        return max((self._beyond_chance(self._peers[x], self._own.get(x, 0.0)) for x in outside), default=0.0)

    def lower_rate(self) -> float:
        own, peers = self.suspect.ordinary_rate, self.peer.ordinary_rate
        return 1 - own / peers if own and peers else 0.0

    def _beyond_chance(self, peers: float, own: float) -> float:
        variance = peers * (1 - peers) / profiles.ordinary_samples(self.peer)
        variance += own * (1 - own) / profiles.ordinary_samples(self.suspect)
        variance += (self.peer.jitter + self.suspect.jitter) ** 2  # a step in which one waits, the other does not
        return peers - own if peers - own > self._sigmas * math.sqrt(max(0.0, variance)) else 0.0

    def where_it_spends_more(self) -> list[str]:
        if not (place := _most_above(self._own, self._peers)):
            return []
        line, activity = place
        how = "waiting for its loader at" if activity == "loading" else "at"
        spends = f"rank {self.suspect.rank} spends {self._own[place]:.0%} of its time {how} {line}"
        lines = [f"{spends}, where rank {self.peer.rank} spends {self._peers.get(place, 0.0):.0%}"]
        if caller := self._caller_of_its_own(place):
            lines.append(f"it gets there from {caller}, where rank {self.peer.rank} was not seen")
        if activity == "loading" and self.suspect.loader_stacks:
            lines += evidence.of_the_dataset(self._found, self.suspect)
        return lines

    def _caller_of_its_own(self, place: Place) -> Frame | None:
        """For a line in a helper that both run: the call that makes most of the difference."""
        if place not in self._peers:
            return None
        found = self._found
        of_the_peer = {frame for tally in self.peer.stacks for frame in found.stack(tally)}
        callers: Counter[Frame] = Counter()
        for tally in self.suspect.stacks:
            if (found.line(tally), tally.activity) == place:
                own = [frame for frame in found.stack(tally) if frame.is_users and frame not in of_the_peer]
                callers.update(dict.fromkeys(own[:1], tally.ordinary))
        extra_samples = (self._own[place] - self._peers[place]) * profiles.ordinary_samples(self.suspect)
        return next((caller for caller, samples in callers.most_common(1) if samples >= extra_samples / 2), None)

    def where_the_peer_waits(self) -> list[str]:
        place = _most_above(self._peers, self._own)
        return [f"rank {self.peer.rank} waits for it at {place[0]}"] if place else []


def _in_long_steps(profile: Profile) -> float:
    return 1 - profiles.ordinary_samples(profile) / profiles.samples(profile)


def _share(places: Places, wanted: Activity) -> float:
    return sum(share for (_, activity), share in places.items() if activity == wanted)


def _waiting(places: Places) -> float:
    return _share(places, "waiting")


def _most_above(places: Places, others: Places) -> Place | None:
    excess = {place: share - others.get(place, 0.0) for place, share in places.items() if place[0]}
    return max((place for place in excess if excess[place] > 0), key=excess.__getitem__, default=None)
