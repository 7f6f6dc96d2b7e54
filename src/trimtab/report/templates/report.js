const box = document.getElementById("search");
if (box) {
  const rows = [...document.querySelectorAll(`#${box.dataset.table} tbody tr`)];
  box.addEventListener("input", () => {
    const wanted = box.value.toLowerCase();
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
    document.getElementById("found").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  });
}
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
