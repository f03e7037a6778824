"""Every Python of the environment that has Ray runs this first; `install-trainers` sees to that.

Ray asks cloud metadata addresses about its host, and a public DNS address about its route. Those
look-ups become stubs, and Ray cannot be imported where there is any interface but loopback.
"""

import importlib.util
import os
import sys

STUBS = {
    "ray._common.usage.usage_lib": {"get_cloud_from_metadata_requests": "unknown"},
    "ray._private.accelerators.tpu": {"_get_tpu_metadata": None},
    "ray._private.services": {"node_ip_address_from_perspective": "127.0.0.1"},
}


class Offline:
    searching = False

    def find_spec(self, name, path=None, target=None):
        if name == "ray":
            refuse_a_network()
        if name not in STUBS or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        load = spec.loader.exec_module

        def load_with_stubs(module):
            load(module)
            for function, answer in STUBS[name].items():
                getattr(module, function)  # a Ray that has moved it must not run
                setattr(module, function, lambda *_, answer=answer, **__: answer)

        spec.loader.exec_module = load_with_stubs
        return spec


def refuse_a_network():
    with open("/proc/net/dev") as table:
        interfaces = [line.partition(":")[0].strip() for line in table if ":" in line]
    if interfaces != ["lo"]:
        raise ImportError(f"Ray may only run with nothing but loopback, not with {interfaces}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # its address is then 127.0.0.1


sys.meta_path.insert(0, Offline())
