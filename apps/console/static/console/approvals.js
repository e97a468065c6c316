// A page with [data-refresh] replaces its [data-live] parts. Nothing is typed inside those.

const REFRESH_MS = 5000;
const root = document.querySelector("[data-refresh]");
let pressing = false;

async function refresh() {
  if (document.hidden) return;
  const response = await fetch(root.dataset.refresh, { redirect: "manual" }).catch(() => null);
  if (!response?.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // Not under a finger, nor under text that is being copied.
  if (pressing || !getSelection().isCollapsed) return;
  for (const part of root.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.textContent + links(fresh) !== part.textContent + links(part)) {
      replace(part, fresh);
    }
  }
}

function links(part) {
  return [...part.querySelectorAll("a")].map((link) => link.getAttribute("href")).join();
}

function replace(part, fresh) {
  const identity = (control) => control.getAttribute("href") ?? control.value;
  const chosen = new Set([...part.querySelectorAll(":checked")].map(identity));
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  part.replaceWith(fresh);
  for (const control of fresh.querySelectorAll("a, [type=checkbox]")) {
    control.checked = chosen.has(identity(control));
    if (identity(control) === focused) control.focus({ preventScroll: true });
  }
}

if (root) {
  const again = () => setTimeout(() => refresh().finally(again), REFRESH_MS);
  again();
  document.addEventListener("visibilitychange", refresh);
  for (const name of ["pointerdown", "pointerup", "pointercancel"]) {
    document.addEventListener(name, () => (pressing = name === "pointerdown"));
  }
}

document.querySelector("[data-select-all]")?.addEventListener("click", () => {
  for (const box of root.querySelectorAll("[type=checkbox]")) box.checked = true;
});

document.querySelector("[data-add-condition]")?.addEventListener("click", () => {
  const last = [...document.querySelectorAll(".mcp-condition")].at(-1);
  const row = last.cloneNode(true);
  for (const field of row.querySelectorAll("input")) field.value = "";
  last.after(row);
  row.querySelector("input").focus();
});
