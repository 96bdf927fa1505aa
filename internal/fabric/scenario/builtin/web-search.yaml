about: |
  Poisson arrivals at half load: many short flows, and a few that carry most bytes.
mtu: 4096B
topology: {kind: leaf-spine, hosts: 32, leaves: 4, spines: 2, uplink: {rate: 400Gbps}}
traffic:
  - {kind: poisson, load: 50%, duration: 3ms, sizes: {1KB: 0, 64KB: 46%, 512KB: 64%, 4MB: 87%, 16MB: 100%}}
variants:
  dcqcn: {}
  pfc-only: {hosts: {control: none}}
  hpcc: {hosts: {control: hpcc}}
  extended: {hosts: {mode: extended}, switch: {pfc: off}}
