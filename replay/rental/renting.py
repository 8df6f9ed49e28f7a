"""Renting within a budget. The lease is written first, and a watchdog is up before the provider is asked."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from tracefit.replay.core.errors import RunError, TracefitError
from tracefit.replay.core.prices import seconds_bought, usd
from tracefit.replay.rental import leases
from tracefit.replay.rental.leases import Allowance, BudgetReached, Lease, LeaseRow, Ledger, over_budget
from tracefit.replay.rental.provider import (
    AnswerLost,
    Machine,
    Need,
    NeverBooted,
    NoCapacity,
    NotCreated,
    Offer,
    Provider,
)
from tracefit.replay.rental.reaping import reap, watched
from tracefit.replay.servers.launch import MachineFault, fault_in
from tracefit.replay.servers.link import Unreachable, linked
from tracefit.replay.servers.process import locked
from tracefit.replay.servers.remote import RemoteHost

log = logging.getLogger(__name__)

MOST_BAD_MACHINES = 3  # in one attempt at an execution; more suggest a fault that is not the machines'
_CREATE_ATTEMPTS = 3
_LONGEST_LEASE_S = 30 * 86_400


@dataclass(frozen=True)
class Rented:
    host: RemoteHost
    offer: Offer
    machine_id: str


@dataclass
class _Held:
    machine: Machine | None = None
    unsure: bool = False  # whether the provider may have a machine of this name that we do not know


@dataclass
class Renter:
    """Rents the machines of one execution."""

    ledger: Ledger
    provider: Provider
    experiment: str
    execution: int
    max_usd: float
    bad_machines: int = field(default=0, init=False)

    def offers_for(self, needs: Sequence[Need]) -> dict[Offer, float]:
        """The offers for the first need, best first, each with the likely cost of all needs; or a refusal."""
        choices = [[offer for offer in self.provider.offers(need) if offer.in_stock] for need in needs]
        for need, offers in zip(needs, choices, strict=True):
            if not offers:
                raise NoCapacity(_no_capacity(self.provider, need, ["none is in stock"]))
        later_usd = sum(
            usd(min(offer.price_per_hour for offer in offers), need.seconds)
            for need, offers in zip(needs[1:], choices[1:], strict=True)
        )
        costs = {offer: later_usd + usd(offer.price_per_hour, needs[0].seconds) for offer in choices[0]}
        spent = self._spent_usd()
        if fitting := {offer: cost for offer, cost in costs.items() if spent + cost <= self.max_usd}:
            return fitting
        raise over_budget(min(costs.values()), spent, self.max_usd)

    def settle(self, need: Need | None, stack: ExitStack) -> Rented | None:
        """Deal with the machines of earlier attempts. One that can serve `need` is entered on `stack`."""
        unended, rented = self.unended(), None
        for lease in (Lease(self.ledger, name) for name in unended):
            with ExitStack() as attempt, suppress(NeverBooted):
                lock = attempt.enter_context(locked(lease.lock_file, f"the watchdog of {lease.name}"))
                if need and not rented and (found := self._reusable(lease, need)):
                    log.info("Going on with %s, which an earlier attempt left running.", lease.name)
                    rented = attempt.enter_context(self._machine(lease, lock, *found))
                    stack.enter_context(attempt.pop_all())
                elif (row := lease.row()) and not row.ended_at:
                    lease.note("taken over", holder=lease.holder)  # to resume is to say that its run is over
        for finding in reap(self.provider, self.ledger) if unended else ():
            if finding.action == "failed" and finding.machine in unended:
                raise RunError(f"{finding.machine} is still running, so no other is rented. {finding.reason}")
        return rented

    def rent(self, needs: Sequence[Need], stack: ExitStack) -> Rented:
        """Enter a machine for the first of `needs` on `stack`. After a bad one, its offer goes last."""
        need, problems, offers = needs[0], [], deque(self.offers_for(needs))
        while offers and self.bad_machines < MOST_BAD_MACHINES:
            offer, left_usd = offers.popleft(), self.max_usd - self._spent_usd()
            if left_usd < usd(offer.price_per_hour, need.seconds):
                problems.append(f"{offer.name} no longer fits max_usd, of which ${left_usd:.2f} are left")
                continue
            deadline = int(
                leases.now() + min(seconds_bought(left_usd, offer.price_per_hour), _LONGEST_LEASE_S)
            )
            lease = Lease(self.ledger, leases.new_name(deadline))
            try:
                with ExitStack() as attempt:
                    lock = attempt.enter_context(locked(lease.lock_file))
                    rented = attempt.enter_context(self._machine(lease, lock, offer, deadline))
                    stack.enter_context(attempt.pop_all())
                    return rented
            except (NoCapacity, MachineFault) as error:
                problems.append(f"{offer.name}: {str(error).splitlines()[0].rstrip('.')}")
                log.warning("%s: %s", offer.name, error)
                if lease.name in self.unended():
                    raise RunError(f"{lease.name} may still be running, so no other is rented.") from None
                if isinstance(error, MachineFault):
                    self.bad_machines += 1
                    offers.append(offer)
        raise RunError(_no_capacity(self.provider, need, list(dict.fromkeys(problems))))

    def unended(self) -> list[str]:
        """The leases whose machines may still be billing."""
        return [row.lease for row in self._rows() if not row.ended_at]

    def _rows(self) -> list[LeaseRow]:
        ours = (self.experiment, self.execution)
        return [row for row in self.ledger.rows() if (row.experiment, row.execution) == ours]

    def _spent_usd(self) -> float:
        """What the execution has spent, over all of its resumes."""
        return sum(row.usd or 0 for row in self._rows())

    def _reusable(self, lease: Lease, need: Need) -> tuple[Offer, float, Machine] | None:
        row = lease.row()
        if not row or row.ended_at or not self.provider.lists_machines:
            return None
        same = (row.gpu, row.gpu_count, row.image)
        fitting = [
            each for each in self.provider.offers(need) if (each.gpu, each.gpu_count, each.image) == same
        ]
        machines, deadline = self.provider.named(lease.name), row.deadline.timestamp()
        if fitting and len(machines) == 1 and leases.now() + need.seconds < deadline:
            return fitting[0], deadline, machines[0]
        return None

    @contextmanager
    def _machine(
        self, lease: Lease, lock: int | None, offer: Offer, deadline: float, machine: Machine | None = None
    ) -> Iterator[Rented]:
        assert lock is not None
        allowance = Allowance(self.max_usd, self._spent_usd(), deadline)
        allowance.price_per_hour, arguments = offer.price_per_hour, self.provider.stored_arguments(lease.name)
        if machine:
            lease.note("taken over", holder=lease.holder)
        else:
            lease.note(
                "requested",
                experiment=self.experiment,
                execution=self.execution,
                provider=self.provider.name,
                gpu=offer.gpu or None,
                gpu_count=offer.gpu_count,
                image=offer.image,
                price_per_hour=offer.price_per_hour,
                deadline=leases.moment(deadline),
                holder=lease.holder,
                provider_arguments=arguments and json.dumps(arguments),
            )
        with self._torn_down(lease, lock, deadline, _Held(machine)) as held, ExitStack() as stack:
            held.machine = machine or self._create(lease, offer, deadline, held, allowance)
            lease.note_machine("created", held.machine)
            host = self._boot(lease, held.machine.id, allowance, stack)
            host.machine, host.gpu = lease.name, host.gpu or (offer.name if offer.gpu else None)
            host.price_per_hour = allowance.price_per_hour
            lease.note("ready", price_per_hour=allowance.price_per_hour)
            yield Rented(host, offer, held.machine.id)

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
                    if held.unsure and self.provider.delete_named(lease.name, expected=not held.machine):
                        ending = "failed" if ending == "refused" else ending
                except TracefitError as error:
                    log.error(
                        "%s may still be running. A watchdog keeps trying to delete it; make sure with "
                        "`tracefit reap`. %s",
                        lease.name,
                        error,
                    )
                else:
                    lease.end(ending)
                    dismiss()
                    if held.machine:
                        log.info("Deleted %s.", lease.name)

    def _create(
        self, lease: Lease, offer: Offer, deadline: float, held: _Held, allowance: Allowance
    ) -> Machine:
        what = f"{offer.gpu_count} × {offer.name} at ${offer.price_per_hour:.2f} an hour"
        log.info("Renting %s, as %s.", what, lease.name)
        held.unsure, problem = True, None
        for _ in range(_CREATE_ATTEMPTS):
            try:
                machine = self.provider.create(lease.name, offer, deadline, allowance.check)
            except NotCreated:
                held.unsure = problem is not None
                raise
            except AnswerLost as error:
                problem = error
                log.warning("The answer was lost (%s). Looking for the machine before asking again.", error)
                found = self.provider.named(lease.name, expected=True)
                if not found:
                    continue
                machine = found[0]
            held.unsure = problem is not None
            return machine
        raise NotCreated(
            f"{self.provider.name} keeps failing to create a machine ({problem}). Try again later."
        )

    def _boot(self, lease: Lease, machine_id: str, allowance: Allowance, stack: ExitStack) -> RemoteHost:
        provider = self.provider

        def while_away() -> None:
            allowance.check()
            try:
                machine = provider.machine(machine_id)
            except RunError:  # it may be our own network that is down
                return
            if not machine or machine.state == "dead":
                raise MachineFault(f"The provider has stopped {lease.name}.")

        def never_booted(problem: str) -> NeverBooted:
            lines = provider.last_lines(machine_id)
            return NeverBooted(f"{problem} {fault_in(lines)[1]}".rstrip() + lines)

        started, problem = time.monotonic(), "It was still starting."
        while (waited_s := time.monotonic() - started) < provider.boot_timeout_s:
            machine = provider.machine(machine_id)
            if not machine or machine.state == "dead":
                raise never_booted("the machine stopped while it was starting; check the image.")
            allowance.price_per_hour = machine.price_per_hour or allowance.price_per_hour
            allowance.check()
            if machine.state == "running" and machine.address:
                try:
                    with ExitStack() as attempt:
                        transport = attempt.enter_context(provider.transport(machine))
                        link = linked(transport, leases.session_of(lease.name), while_away, tidy=False)
                        host = RemoteHost(attempt.enter_context(link), allowance.check)
                        stack.enter_context(attempt.pop_all())
                        return host
                except Unreachable as error:  # sshd is installed after the container has started
                    problem = str(error)
            time.sleep(min(0.5 + waited_s / 5, 5))
        raise never_booted(f"the machine did not come up within {provider.boot_timeout_s:g} s. {problem}")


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
        f"Could not rent {need.gpu_count} × {' or '.join(need.gpus) or 'GPU'} from {provider.name}: "
        f"{'; '.join(problems)}. Try again later with --resume, or list other types in gpu_fallbacks."
    )
