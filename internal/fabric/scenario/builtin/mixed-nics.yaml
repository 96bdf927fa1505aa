about: |
  Old NICs merge CNPs at the receiver and new ones at the sender, here both over 50 us.
  So old senders to a new receiver slow too much, until new NICs behave as old ones do.
mtu: 4096B
topology: {kind: star, hosts: 5, link: {rate: 40Gbps}}
switch: {ecn: {kmin: 100KB, kmax: 400KB, pmax: 20%}}
traffic:
  - {kind: flows, name: old, from: h1-h2, to: h0, size: 20MB}
  - {kind: flows, name: new, from: h3-h4, to: h0, size: 20MB}
variants:
  mixed:
    host_groups: [{hosts: all, generation: 2, decrease_period: 50us}, {hosts: h1-h2, generation: 1}]
  fixed:
    hosts: {generation: 2, cnp_interval: 50us, decrease_period: 0, burst: 16KiB}
    host_groups: [{hosts: h1-h2, generation: 1}]
