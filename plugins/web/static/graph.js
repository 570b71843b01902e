// Pointing at a plugin in the graph picks out its edges and its neighbours.
import { $$, on } from "./dom.js";

function pick(graph, event) {
  const id = event.target.closest(".node")?.dataset.node;
  const near = new Set([id]);
  for (const edge of $$(".edge", graph)) {
    const { from, to } = edge.dataset;
    if (edge.classList.toggle("picked", from === id || to === id)) near.add(from).add(to);
  }
  for (const node of $$(".node", graph)) node.classList.toggle("picked", near.has(node.dataset.node));
  graph.classList.toggle("picking", id !== undefined);
}

on("pointerover", ".graph", pick);
on("focusin", ".graph", pick);
