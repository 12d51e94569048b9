// Creation of elements and tables, and rendering of charts.

/** Create an element. String children become text nodes, so user text is never parsed as markup. */
function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const createButton = (onclick, ...children) => createElement("button", { type: "button", onclick }, ...children);

function createStatusDot(status) {
  const node = createElement("i");
  node.dataset.status = status;
  return node;
}

const createChip = (onclick, label, name) => createButton(onclick, createElement("small", {}, `${label} `), name);

/** Create a table cell. On narrow screens, CSS shows `heading` above its value. */
function createCell(heading, ...children) {
  const node = createElement("td", {}, ...children);
  node.dataset.heading = heading;
  return node;
}

/** Fill `table` from [heading, formatRow] pairs. The first is the row header, and empty columns are omitted. */
function fillTable(table, allColumns, rows) {
  const columns = allColumns.filter(([, formatRow], index) => !index || rows.some((row) => formatRow(row) !== "–"));
  const createCells = (row) => columns.map(([heading, formatRow], index) =>
    index ? createCell(heading, formatRow(row)) : createElement("th", { scope: "row" }, formatRow(row)));
  table.parentElement.hidden = !rows.length;
  table.replaceChildren(
    createElement("thead", {}, createElement("tr", {}, ...columns.map(([name]) => createElement("th", { scope: "col" }, name)))),
    createElement("tbody", {}, ...rows.map((row) => createElement("tr", {}, ...createCells(row)))),
  );
}

const makeNumberColumn = (heading, table, name) => [heading, (row) => formatNumber(table[name]?.[row])];

/** Show a hint while `container` overflows, and scroll focused cells out from under its sticky column. */
function watchOverflow(container) {
  const note = createElement("p", { className: "overflow small screen", hidden: true });
  const updateIndicators = () => {
    const overflowWidth = container.scrollWidth - container.clientWidth;
    note.textContent = joinSentences(overflowWidth >= 1 && "Scroll sideways for more columns →",
      container.scrollHeight - container.clientHeight > 1 && "Scroll the table for more rows ↓");
    note.hidden = !note.textContent;
    container.classList.toggle("cut-left", container.scrollLeft >= 1);
    container.classList.toggle("cut-right", overflowWidth - container.scrollLeft >= 1);
    container.style.scrollPaddingLeft = `${(container.querySelector("th")?.offsetWidth ?? 0) + 8}px`;
  };
  container.before(note);
  container.onscroll = updateIndicators;
  container.addEventListener("focusin", ({ target }) => {
    if (target.matches("tr > :not(:first-child) > :focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
  new ResizeObserver(updateIndicators).observe(container.firstElementChild);
  addEventListener("resize", updateIndicators);
}

const VEGA_LOG_LEVEL_ERROR = 1;
const vegaViews = new Map();
let renderQueue = Promise.resolve();

/** Run `job` after all earlier render jobs, so that a slow chart cannot overwrite a newer one. */
function enqueueRender(job) {
  const currentRender = renderQueue = renderQueue.then(job).catch(console.error);
  getElement("main").ariaBusy = "true";
  currentRender.then(() => { if (renderQueue === currentRender) getElement("main").ariaBusy = "false"; });
}

function finalizeView(container) {
  vegaViews.get(container)?.finalize();
  vegaViews.delete(container);
}

function renderPlaceholder(container, message) {
  enqueueRender(() => {
    finalizeView(container);
    for (const name of ["role", "aria-label", "aria-roledescription"]) container.removeAttribute(name);
    container.replaceChildren(createElement("p", { className: "empty" }, message));
  });
}

/** Render `template` over `datasets`. `name` is the ARIA label, and `yTitle` overrides the y axis title. */
function renderChart(container, template, datasets, name, yTitle) {
  enqueueRender(async () => {
    for (const other of vegaViews.keys()) if (other === container || !other.isConnected) finalizeView(other);
    if (!container.isConnected) return;
    const spec = { ...structuredClone(template), datasets, width: container.clientWidth || template.width };
    spec.autosize = { type: "fit", contains: "padding" };
    if (yTitle != null) for (const { encoding } of spec.layer) if (encoding.y) encoding.y.axis.title = yTitle;
    container.style.minHeight = `${spec.height}px`;
    // `ast` interprets expressions, since the content security policy forbids eval. Empty layers would log warnings.
    vegaViews.set(container,
      await vegaEmbed(container, spec, { actions: false, renderer: "svg", ast: true, logLevel: VEGA_LOG_LEVEL_ERROR }));
    container.setAttribute("role", "img");
    container.setAttribute("aria-label", name);
  });
}
