about: |
  PFC spreads an incast's congestion to a flow that goes elsewhere.
topology: {kind: leaf-spine, hosts: 16, leaves: 2, spines: 1, uplink: {rate: 800Gbps}}
switch: {buffer: 8MiB}
traffic:
  - {kind: incast, from: "h0-h3, h10-h15", to: h8, size: 4MB}
  - {kind: flows, name: victim, from: h4, to: h9, size: 4MB, start: 200us}
variants:
  pfc-only: {hosts: {control: none}}
  dcqcn: {switch: {ecn: {kmin: 100KB, kmax: 400KB}}}
  extended: {hosts: {mode: extended}, switch: {pfc: off}}
