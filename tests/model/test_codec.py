"""The model as JSON."""

import json

from exporter.model.codec import decode, encode
from exporter.model.snapshots import Incident
from tests.support.layouts import Layout


def test_an_incident_survives_json():
    layout = Layout(2, 2, 2)
    del layout.programs[3][2:]
    incident = Incident(cause="absent", culprits=(3,), ranks=tuple(layout.run(40)))
    assert decode(Incident, json.loads(json.dumps(encode(incident)))) == incident
