"""A released name can never be taken back, so adding one must be a decision."""

import roomlog.agents

PUBLIC = """
    join Room Lease Task TaskHandle Leader Decision Barrier Passage Record Message
    join_sync SyncRoom SyncLease SyncTask SyncLeader
    FencedFile fence_row fence_row_async guard_tools writes current_lease
    Refused NotFound LeaseLost Deposed StaleToken TaskFailed DecisionFailed BarrierAborted
    GiveUp Park UnknownAgentWarning
"""


def test_the_public_names_are_these_and_each_loads():
    assert roomlog.agents.__all__ == sorted(PUBLIC.split())
    assert set(roomlog.agents.__all__) <= set(dir(roomlog.agents))
    assert all(getattr(roomlog.agents, name).__name__ == name for name in PUBLIC.split())
