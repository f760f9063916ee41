"""The situations that the kit puts an agent in. The monitor judges its work throughout."""

from roomlog.conformance.agent.cases import (
    gateway_faults,
    holder,
    leader,
    member,
    proposer,
    replier,
    voter,
    worker,
    workflow,
)

_ROLES = (worker, holder, leader, voter, proposer, member, replier, workflow)
CHECKS = [check for each in _ROLES for check in each.role.checks] + gateway_faults.checks
