about: |
  At 800 Gb/s over 400 km, one lossless class needs 400 MB of headroom.
  With less the class drops packets. No switch chip has that much buffer.
mtu: 4096B
topology:
  kind: star
  hosts: 1
  regions: 2
  link: {rate: 800Gbps}
  long_link: {length: 400km}
  links: [{between: [h1, r1.s0], rate: 400Gbps}]
hosts: {control: none}
traffic:
  - {kind: flows, from: h0, to: h1, size: 100MB}
variants:
  enough: {switch: {buffer: 512MB}}
  ordinary-switch: {switch: {buffer: 64MB, pfc: {headroom: 16MB}}}
