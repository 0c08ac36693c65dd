"""The dashboard's page of tenants, and the savings on its overview."""

from playwright.sync_api import expect

from tests.support.service import eventually


def row_of(visitor, name):
    return visitor.page.get_by_role("row").filter(has_text=name)


def test_an_admin_pauses_a_tenant_and_cancels_its_backlog(new_visitor):
    admin, team = new_visitor(admin=True), new_visitor()
    handles = [team.client.submit("Hi", model="unserved") for _ in range(3)]
    name = team.client.tenants()[0].name
    admin.open("tenants").on("dialog", lambda dialog: dialog.accept())
    row = row_of(admin, name)
    expect(row.get_by_role("cell").nth(1)).to_have_text("3")
    row.get_by_role("button", name="Pause").click()
    expect(row).to_contain_text("paused")
    assert handles[0].status().paused
    row.get_by_role("button", name="Cancel all").click()
    expect(admin.page.get_by_role("status")).to_have_text("Cancelled 3 requests.")
    row.get_by_role("button", name="Resume").click()
    expect(row).not_to_contain_text("paused")
    assert {handle.status().status for handle in handles} == {"cancelled"}

    team.open("tenants")
    expect(team.page.locator("tbody tr")).to_have_count(1)


def test_the_budget_left_and_the_savings_are_shown(service, new_visitor):
    admin, client = new_visitor(admin=True), service.client_with(service.new_key("thrifty"))
    for _ in range(2):
        client.run("word " * 200, max_tokens=1, expires_in=600)
    assert client.submit("Hi", model="unserved", expires_in=0.1).wait(30).status == "expired"
    eventually(lambda: client.tenants()[0].budget.spent > 400)
    admin.open("tenants?name=thrif")
    expect(row_of(admin, "thrifty")).to_contain_text("of 1M tokens")
    expect(admin.page.locator("tbody tr")).to_have_count(1)

    total = client.usage()["total"]
    assert total["cached_tokens"] > 0
    admin.follow("Overview")
    reused = f"{round(100 * total['cached_tokens'] / total['input_tokens'])}%"
    expect(admin.card("Savings").locator(".value")).to_have_text([reused, "67%"])
