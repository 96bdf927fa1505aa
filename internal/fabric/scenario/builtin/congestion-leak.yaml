about: |
  Head-of-line blocking in a NIC holds all its flows to the rate of the slowest.
mtu: 4096B
topology: {kind: star, hosts: 10}
traffic:
  - {kind: incast, name: congested, from: h2-h9, to: h0, size: 10MB}
  - {kind: flows, name: bystander, from: h2, to: h1, size: 5MB, start: 500us}
variants:
  healthy: {}
  leaking: {hosts: {head_of_line: on}}
