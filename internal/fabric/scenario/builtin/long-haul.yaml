about: |
  DCQCN shares a link evenly between round trips of 2 us and 1.77 ms.
mtu: 4096B
topology:
  kind: star
  hosts: 3
  link: {rate: 40Gbps, delay: 500ns}
  links: [{between: [h2, s0], delay: 884us}]
switch:
  buffer: 32MiB
  ecn: {kmin: 1MB, kmax: 2MB, pmax: 5%}
traffic:
  - {kind: flows, name: near, from: h1, to: h0, size: 400MB, message: 64KiB, depth: 160}
  - {kind: flows, name: far, from: h2, to: h0, size: 400MB, message: 64KiB, depth: 160}
