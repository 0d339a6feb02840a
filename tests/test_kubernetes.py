"""The manifest, against the API's schema and against the server that it starts."""

import kubernetes_validate
import pytest
import yaml

from harness import ROOT, TEXT, Server

OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]["spec"]


def validate(given):
    kubernetes_validate.validate(given, kubernetes_validate.utils.latest_version(), strict=True)


def test_every_object_fits_the_schema_and_a_slip_would_not():
    for each in OBJECTS.values():
        validate(each)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate({**OBJECTS["Service"], "spec": {"port": 80}})


def test_the_pod_has_the_probes_the_metrics_and_the_time_that_the_manifest_counts_on(tiny_dir):
    (container,) = POD["containers"]
    variables = {each["name"]: each.get("value", "key") for each in container["env"]}
    wait = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] >= wait + int(variables["SERVING_SHUTDOWN_GRACE_PERIOD"]) + 10
    command, _, *flags = container["args"]
    with Server([tiny_dir, *flags], variables=variables) as server:
        paths = [container[f"{each}Probe"]["httpGet"]["path"] for each in ("startup", "liveness", "readiness")]
        assert (command, [server.ready().http.get(each).status_code for each in paths]) == ("serve", [200] * 3)
        assert (server.post(TEXT, prompt="a").status_code, '"WARN"' in server.log) == (401, False)
        metrics = server.http.get("/metrics").text
        assert all(
            f"\n{e['pods']['metric']['name']}{{" in metrics
            for e in OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"]
        )
