package model

import "slices"

// FindCycle returns a cycle in a directed graph, in order, or nil.
func FindCycle[T comparable](nodes []T, next map[T][]T) []T {
	const onPath, cleared = 1, 2
	state := map[T]int{}
	var path []T
	var visit func(T) []T
	visit = func(node T) []T {
		switch state[node] {
		case onPath:
			return path[slices.Index(path, node):]
		case cleared:
			return nil
		}
		state[node], path = onPath, append(path, node)
		for _, following := range next[node] {
			if cycle := visit(following); cycle != nil {
				return cycle
			}
		}
		state[node], path = cleared, path[:len(path)-1]
		return nil
	}
	for _, node := range nodes {
		if cycle := visit(node); cycle != nil {
			return cycle
		}
	}
	return nil
}
