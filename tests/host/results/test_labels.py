"""An agent has one name in every table."""

from harness.host.results import groups, score_tables
from tests.host.results.summaries import made_up


def test_an_agent_goes_by_its_label_or_else_by_its_kind(tmp_path):
    asked = {
        "sac": ["agent=sac"],
        "custom": ["agent=custom", "agent.target=mine:Bonus"],
        "other": ["agent=custom", "agent.target=mine:Other"],
        "wide": ["agent=sac", "agent.hidden=[512]", "agent.label=Wide SAC"],
    }
    runs = [made_up(tmp_path / name, *overrides, swept={"agent": name}) for name, overrides in asked.items()]
    found = groups.groups(runs)
    names = ["Bonus", "Other", "Wide SAC", "sac"]
    assert sorted(score_tables.key_cells(group, ["agent"])["agent"] for group in found) == names
    assert sorted(group.method for group in found) == names
    assert sorted(group.agent for group in found) == names
