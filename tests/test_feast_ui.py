"""Feast's web UI, which needs the extra `ui`, on the bundled repo."""

from fastapi.testclient import TestClient
from feast import ui_server
from feast_support import apply_repo

from tbstore.features.views.builtin import VIEWS


def test_ui_serves_its_page_and_each_view(store):
    feast = apply_repo(store)
    with TestClient(ui_server.get_app(feast, feast.project)) as client:
        assert "<title>Feast" in client.get("/").text
        for name in VIEWS:
            response = client.get(f"/api/v1/feature_views/{name}", params={"project": feast.project})
            assert response.raise_for_status().json()["spec"]["name"] == name
