"""Renting within a budget. The lease is written first, and a watchdog is up before the provider is asked."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tracefit.analysis.locks import locked
from tracefit.analysis.rental import leases
from tracefit.analysis.rental.leases import Lease
from tracefit.analysis.rental.money import Allowance, BudgetReached, over_budget
from tracefit.analysis.rental.reaping import reap
from tracefit.analysis.rental.teardown import delete_named, named, watched
from tracefit.analysis.store import Store
from tracefit.replay.errors import RunError, TracefitError
from tracefit.replay.servers.providers import access
from tracefit.replay.servers.providers.catalogue import find_offer
from tracefit.replay.servers.providers.provider import (
    AnswerLost,
    Machine,
    NoCapacity,
    NotCreated,
    Offer,
    Order,
    Provider,
)
from tracefit.replay.servers.remote.host import Host
from tracefit.replay.servers.remote.link import Address, Unreachable, linked

log = logging.getLogger(__name__)

_CREATE_ATTEMPTS = 3
_LONGEST_LEASE_S = 30 * 86_400


class NeverBooted(RunError):
    """A machine was created and could not be used."""


@dataclass(frozen=True)
class Need:
    """One kind of machine, and how long it is likely to be needed."""

    gpus: Sequence[str]  # the first choice, then its fallbacks
    gpu_count: int
    image: str
    seconds: float


@dataclass(frozen=True)
class Terms:
    """What holds for every machine of one execution."""

    experiment: str
    execution: int
    max_usd: float
    disk_gb: int
    boot_timeout_s: float
    min_cuda_version: str | None
    share_key: bool
    ssh_config: Path | None
    python: str


@dataclass(frozen=True)
class Rented:
    host: Host
    name: str  # the same for every machine of this kind
    price_per_hour: float


@dataclass
class _Held:
    machine: Machine | None = None
    in_doubt: bool = False  # whether the provider may have a machine of this name that we do not know


@dataclass(frozen=True)
class Renter:
    store: Store
    provider: Provider
    terms: Terms

    def offers_for(self, needs: Sequence[Need]) -> list[Offer]:
        """The offers for the first need, best first, that leave enough for the others; or a refusal."""
        choices = []
        for need in needs:
            offers = self.provider.offers(need.gpu_count)
            wanted = [find_offer(offers, gpu) for gpu in need.gpus]
            choices.append([offer for offer in wanted if offer.in_stock])
            if not choices[-1]:
                raise NoCapacity(_no_capacity(self.provider, need, ["none is in stock"]))
        later_usd = sum(
            min(offer.price_per_hour for offer in offers) * need.seconds / 3600
            for need, offers in zip(needs[1:], choices[1:], strict=True)
        )
        costs = {offer: later_usd + offer.price_per_hour * needs[0].seconds / 3600 for offer in choices[0]}
        spent = self._spent_usd()
        if fitting := [offer for offer, usd in costs.items() if spent + usd <= self.terms.max_usd]:
            return fitting
        raise over_budget(min(costs.values()), spent, self.terms.max_usd)

    def settle(self, need: Need | None, stack: ExitStack) -> Rented | None:
        """Deal with the machines of earlier attempts. One that can serve `need` is entered on `stack`."""
        unended = self.store.query(
            "SELECT lease FROM leases WHERE experiment = ? AND execution = ? AND ended_at IS NULL",
            [self.terms.experiment, self.terms.execution],
        )["lease"]
        rented = None
        for lease in (Lease(self.store, name) for name in unended):
            with ExitStack() as attempt, suppress(NeverBooted):
                lock = attempt.enter_context(locked(lease.lock_file, f"the watchdog of {lease.name}"))
                if need and not rented and (found := self._reusable(lease, need)):
                    log.info("Going on with %s, which an earlier attempt left running.", lease.name)
                    rented = attempt.enter_context(self._machine(lease, lock, need, *found))
                    stack.enter_context(attempt.pop_all())
        for finding in reap(self.provider, self.store) if len(unended) else ():
            if finding.action == "failed" and finding.machine in unended:
                raise RunError(f"{finding.machine} is still running, so no other is rented. {finding.reason}")
        return rented

    def rent(self, needs: Sequence[Need], stack: ExitStack) -> Rented:
        """Enter a machine for the first of `needs` on `stack`."""
        need, problems = needs[0], []
        for offer in self.offers_for(needs):
            left_usd = self.terms.max_usd - self._spent_usd()
            if left_usd < offer.price_per_hour * need.seconds / 3600:
                problems.append(f"{offer.names[0]} no longer fits max_usd, of which ${left_usd:.2f} are left")
                continue
            deadline = int(leases.now() + min(left_usd / offer.price_per_hour * 3600, _LONGEST_LEASE_S))
            lease = Lease(self.store, leases.new_name(deadline))
            try:
                with ExitStack() as attempt:
                    lock = attempt.enter_context(locked(lease.lock_file))
                    rented = attempt.enter_context(self._machine(lease, lock, need, offer, deadline))
                    stack.enter_context(attempt.pop_all())
                    return rented
            except (NoCapacity, NeverBooted) as error:
                problems.append(f"{offer.names[0]}: {str(error).rstrip('.')}")
                log.warning("%s.", problems[-1])
        raise RunError(_no_capacity(self.provider, need, problems))

    def _spent_usd(self) -> float:
        return leases.spent_usd(self.store, self.terms.experiment, self.terms.execution)

    def _reusable(self, lease: Lease, need: Need) -> tuple[Offer, float, Machine] | None:
        row = lease.row()
        if not row or row["ended_at"] or (row["gpu_count"], row["image"]) != (need.gpu_count, need.image):
            return None
        offers, deadline = self.provider.offers(need.gpu_count), row["deadline"].timestamp()
        fitting = [offer for gpu in need.gpus if (offer := find_offer(offers, gpu)).gpu == row["gpu"]]
        machines = named(self.provider, lease.name)
        if fitting and len(machines) == 1 and leases.now() + need.seconds < deadline:
            return fitting[0], deadline, machines[0]
        return None

    @contextmanager
    def _machine(
        self,
        lease: Lease,
        lock: int | None,
        need: Need,
        offer: Offer,
        deadline: float,
        machine: Machine | None = None,
    ) -> Iterator[Rented]:
        assert lock is not None
        allowance = Allowance(self.terms.max_usd, self._spent_usd(), deadline)
        if not machine:
            lease.note(
                "requested",
                experiment=self.terms.experiment,
                execution=self.terms.execution,
                provider=self.provider.name,
                gpu=offer.gpu,
                gpu_count=need.gpu_count,
                image=need.image,
                price_per_hour=offer.price_per_hour,
                deadline=leases.moment(deadline),
            )
        with self._torn_down(lease, lock, deadline, _Held(machine)) as held, ExitStack() as stack:
            held.machine = machine or self._create(lease, need, offer, deadline, held)
            lease.note_machine("created", held.machine)
            allowance.price_per_hour = held.machine.price_per_hour or offer.price_per_hour
            host = self._boot(lease, held.machine.id, allowance, stack)
            host.machine, host.gpu = lease.name, host.gpu or offer.names[0]
            lease.note("ready", price_per_hour=allowance.price_per_hour)
            kind = f"{self.provider.name}:{need.gpu_count}x{offer.names[0]}"
            yield Rented(host, kind, allowance.price_per_hour)

    @contextmanager
    def _torn_down(self, lease: Lease, lock: int, deadline: float, held: _Held) -> Iterator[_Held]:
        with watched(lease, self.provider, deadline, lock) as dismiss:
            ending = "finished"
            try:
                yield held
            except BaseException as error:
                ending = _ending(error)
                raise
            finally:
                try:
                    if held.machine:
                        self.provider.delete(held.machine.id)
                    if held.in_doubt and delete_named(self.provider, lease.name, expected=not held.machine):
                        ending = "failed" if ending == "refused" else ending
                except TracefitError as error:
                    log.error(
                        "%s may still be running. %s A watchdog keeps trying to delete it; make sure with "
                        "`tracefit reap`.",
                        lease.name,
                        error,
                    )
                else:
                    lease.end(ending)
                    dismiss()
                    if held.machine:
                        log.info("Deleted %s.", lease.name)

    def _create(self, lease: Lease, need: Need, offer: Offer, deadline: float, held: _Held) -> Machine:
        order = Order(
            lease.name,
            offer.gpu,
            need.gpu_count,
            need.image,
            self.terms.disk_gb,
            self.terms.min_cuda_version,
            access.boot_command(),
            access.boot_env(self.provider, lease.name, deadline, share_key=self.terms.share_key),
        )
        what = f"{need.gpu_count} × {offer.names[0]} at ${offer.price_per_hour:.2f} an hour"
        log.info("Renting %s, as %s.", what, lease.name)
        held.in_doubt, problem = True, None
        for _ in range(_CREATE_ATTEMPTS):
            try:
                machine = self.provider.create(order)
            except NotCreated:
                held.in_doubt = problem is not None
                raise
            except AnswerLost as error:
                problem = error
                log.warning("The answer was lost (%s). Looking for the machine before asking again.", error)
                found = named(self.provider, lease.name, expected=True)
                if not found:
                    continue
                machine = found[0]
            held.in_doubt = problem is not None
            return machine
        raise NotCreated(
            f"{self.provider.name} keeps failing to create a machine ({problem}). Try again later."
        )

    def _boot(self, lease: Lease, machine_id: str, allowance: Allowance, stack: ExitStack) -> Host:
        config = ["-F", str(self.terms.ssh_config)] if self.terms.ssh_config else []
        options = [*config, *stack.enter_context(access.ssh_options(self.provider, lease.name))]
        address = Address("", options, self.terms.python)

        def while_away() -> None:
            allowance.check()
            try:
                machine = self.provider.machine(machine_id)
            except RunError:  # it may be our own network that is down
                return
            if not machine or machine.state == "dead":
                raise RunError(f"The provider has stopped {lease.name}. Go on with --resume.")

        started, problem = time.monotonic(), "It was still starting."
        while (waited_s := time.monotonic() - started) < self.terms.boot_timeout_s:
            allowance.check()
            machine = self.provider.machine(machine_id)
            if not machine or machine.state == "dead":
                raise NeverBooted("the machine stopped while it was starting; check the image")
            allowance.price_per_hour = machine.price_per_hour or allowance.price_per_hour
            if machine.state == "running" and machine.ssh:
                try:
                    link = linked(replace(address, destination=machine.ssh), "lease", while_away, tidy=False)
                    return Host(stack.enter_context(link), allowance.check)
                except Unreachable as error:  # sshd is installed after the container has started
                    problem = str(error)
            time.sleep(min(0.5 + waited_s / 5, 5))
        raise NeverBooted(
            f"the machine did not come up within boot_timeout ({self.terms.boot_timeout_s:g} s). {problem}"
        )


def _ending(error: BaseException) -> str:
    endings = {
        BudgetReached: "budget",
        NeverBooted: "never_booted",
        NotCreated: "refused",
        Exception: "failed",
    }
    return next((word for kind, word in endings.items() if isinstance(error, kind)), "interrupted")


def _no_capacity(provider: Provider, need: Need, problems: Sequence[str]) -> str:
    return (
        f"Could not rent {need.gpu_count} × {' or '.join(need.gpus)} from {provider.name}: "
        f"{'; '.join(problems)}. Try again later, or list other types in gpu_fallbacks."
    )
