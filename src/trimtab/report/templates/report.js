// Searching hides rows on the screen alone, so that a printout is never filtered.
const box = document.getElementById("search");
if (box) {
  const rows = [...document.querySelectorAll(`#${box.dataset.table} tbody tr`)];
  box.addEventListener("input", () => {
    const wanted = box.value.toLowerCase();
    const matches = rows.filter((row) => !row.classList.toggle("unmatched", !row.textContent.toLowerCase().includes(wanted)));
    document.getElementById("found").textContent = `${matches.length} of ${rows.length}`;
  });
}

addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));

// Each term of the glossary gets its definition on hover, where it first stands under each heading.
// Longer names come first, so that "KL budget" is not taken for "KL".
const entries = [...document.querySelectorAll(".glossary > div")].sort((one, other) => other.id.length - one.id.length);
const anyTerm = new RegExp(entries.map((entry) => `(${entry.dataset.pattern})`).join("|"), "gi");
const leftAlone = "a, code, pre, h1, h3, dt, nav, summary, .text, .user, .state";

function ownTexts(node) {
  if (node.nodeType === Node.TEXT_NODE || node.nodeName === "H2") return [node];
  const isOwn = node.nodeType === Node.ELEMENT_NODE && !node.matches(leftAlone);
  return isOwn ? [...node.childNodes].flatMap(ownTexts) : [];
}

function definitionOf(entry, word) {
  const link = document.createElement("a");
  link.className = "term";
  link.href = `#${entry.id}`;
  link.title = entry.querySelector("dd").textContent;
  link.textContent = word;
  return link;
}

const defined = new Set();
for (const node of ownTexts(document.querySelector("main"))) {
  if (node.nodeName === "H2") {
    defined.clear();
    continue;
  }
  const pieces = [];
  let end = 0;
  for (const match of node.data.matchAll(anyTerm)) {
    const entry = entries[match.slice(1).findIndex(Boolean)];
    if (defined.has(entry)) continue;
    defined.add(entry);
    pieces.push(node.data.slice(end, match.index), definitionOf(entry, match[0]));
    end = match.index + match[0].length;
  }
  if (pieces.length) node.replaceWith(...pieces, node.data.slice(end));
}
