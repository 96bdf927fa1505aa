about: |
  Bulk transfers want late ECN marks, and incasts with short flows among them early ones.
  Switches that learn their thresholds follow the traffic as it shifts.
mtu: 4096B
topology: {kind: star, hosts: 12}
traffic:
  - {kind: flows, name: bulk, from: h1-h2, to: h0, size: 2MB, repeat: 20, every: 500us}
  - {kind: incast, name: incast, from: h3-h10, to: h0, size: 15MB, start: 11ms}
  - {kind: flows, name: short, from: h11, to: h0, size: 8KB, start: 12ms, repeat: 80, every: 100us}
variants:
  early: {switch: {ecn: {kmin: 25KB, kmax: 100KB}}}
  middle: {switch: {ecn: {kmin: 200KB, kmax: 800KB}}}
  late: {switch: {ecn: {kmin: 1600KB, kmax: 6400KB}}}
  learning: {switch: {ecn: {kmin: 200KB, kmax: 800KB, learn: on}}}
