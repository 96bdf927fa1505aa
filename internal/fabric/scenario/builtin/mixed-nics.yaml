about: |
  Old NICs cut their rate for each CNP, and new receivers send one for each mark.
  So old senders slow too much, until the new receiver limits its CNPs as old ones do.
mtu: 4096B
topology: {kind: star, hosts: 5, link: {rate: 40Gbps}}
switch: {ecn: {kmin: 100KB, kmax: 400KB, pmax: 20%}}
host_groups: [{hosts: h1-h2, generation: 1}]
traffic:
  - {kind: flows, name: old, from: h1-h2, to: h0, size: 20MB}
  - {kind: flows, name: new, from: h3-h4, to: h0, size: 20MB}
variants:
  mixed: {}
  fixed: {hosts: {cnp_interval: 50us, decrease_period: 0, burst: 16KiB}}
