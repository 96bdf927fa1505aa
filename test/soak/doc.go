// Package soak runs verbs and streams for a long time, between processes whose
// network loses packets and is cut, and whose peers are killed. It needs root:
//
//	FARWIRE_SOAK=30m go test -v -timeout 0 ./test/soak
//
// Three agents each keep connections to the other two, and verify all that they
// move. A connection may fail only if its peer was killed. Four times in a run the
// load rests, with the lasting connections left open, and the two agents that are
// never killed must hold no more than they did at the first rest.
package soak
