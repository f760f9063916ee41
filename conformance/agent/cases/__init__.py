"""The situations that the kit puts an agent in. The monitor judges its work throughout."""

from roomlog.conformance.agent.cases import holder, leader, worker

CHECKS = [check for each in (worker, holder, leader) for check in each.role.checks]
