import dataclasses

import ipusim

options = ipusim.Options(replicas=4, accumulation=8, recompute="auto")
assert dataclasses.replace(options, replicas=1).changed() == {
    "accumulation": 8,
    "recompute": "auto",
}
