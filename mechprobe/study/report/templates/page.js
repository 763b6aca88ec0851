const getMenu = name => document.getElementById("menu-" + name);
const getPlot = panel => document.querySelector(`#${panel.name} .plot`);
const getFigure = panel => panel.figures[panel.menus.map(name => getMenu(name).selectedIndex).join(",")];

const unescapeLabel = text => text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
const narrow = matchMedia("(max-width: 800px)");

// Moves each column of subplots below the one before it, so that every subplot has the full width.
function stackColumns(layout) {
  const xAxes = Object.keys(layout).filter(key => key.startsWith("xaxis") && layout[key].domain);
  const getYAxis = xKey => layout[xKey.replace("xaxis", "yaxis")];
  const starts = [...new Set(xAxes.map(key => layout[key].domain[0]))].sort((a, b) => a - b);
  if (starts.length < 2) return;
  const blockHeight = Math.max(layout.height - 130, 160), gap = 110;
  const total = starts.length * (blockHeight + gap) - gap;
  const moveY = (y, column) => ((starts.length - 1 - column) * (blockHeight + gap) + y * blockHeight) / total;
  const firstColumn = xAxes.filter(key => layout[key].domain[0] === starts[0]).map(key => structuredClone(getYAxis(key)));
  for (const note of (layout.annotations ?? []).filter(note => note.xref === "paper")) {
    Object.assign(note, { x: 0.5, y: moveY(note.y, starts.findLastIndex(start => start <= note.x)) });
  }
  for (const key of xAxes) {
    const yAxis = getYAxis(key), column = starts.indexOf(layout[key].domain[0]);
    const first = firstColumn.find(axis => axis.domain[0] === yAxis.domain[0]);
    if (yAxis.showticklabels === false) {  // it relied on the labels of the first column
      Object.assign(yAxis, { showticklabels: true, tickvals: first.tickvals, ticktext: first.ticktext, title: first.title });
    } else if (column > 0 && first.ticktext) {  // the first column names the rows
      yAxis.title = { text: first.ticktext[0], font: { size: 10 } };
    }
    layout[key].domain = [0, 1];
    yAxis.domain = yAxis.domain.map(y => Math.min(1, moveY(y, column)));
  }
  if (layout.coloraxis) Object.assign(layout.coloraxis.colorbar, { len: 1 / starts.length, y: 1, yanchor: "top" });
  layout.height = total + 150;
}

// A figure is drawn once its section is open, since a hidden one has no width.
function drawPanels(isSelected = () => true) {
  for (const panel of panels.filter(isSelected)) {
    if (getPlot(panel).closest("details:not([open])")) continue;
    const { data, layout } = structuredClone(getFigure(panel));
    document.querySelector(`#${panel.name} h4`).textContent = narrow.matches ? unescapeLabel(layout.title.text) : "";
    if (narrow.matches) {  // the title wraps above the figure
      stackColumns(layout);
      Object.assign(layout, { title: { text: "" }, font: { size: 10 }, margin: { ...layout.margin, t: 24, l: 40, r: 8 } });
    }
    // A swipe must scroll the page, so it cannot also zoom.
    const isSwiped = narrow.matches || matchMedia("(pointer: coarse)").matches;
    if (isSwiped) layout.dragmode = false;
    getPlot(panel).style.height = layout.height + "px";
    const options = { responsive: true, displaylogo: false, showSendToCloud: false, displayModeBar: !isSwiped && "hover" };
    Plotly.react(getPlot(panel), data, layout, options);
  }
}

const menus = [...document.querySelectorAll("select")];
const getMenuName = menu => menu.id.replace("menu-", "");

// `choices` has a label for each menu name. Unknown names and labels are ignored.
function selectChoices(choices) {
  for (const [name, label] of choices) {
    const index = [...getMenu(name)?.options ?? []].findIndex(option => option.textContent === label);
    if (index < 0) continue;
    getMenu(name).selectedIndex = index;
    getMenu(name).closest("details")?.toggleAttribute("open", true);
  }
}

function writeChoicesToUrl() {
  const query = new URLSearchParams(menus.map(menu => [getMenuName(menu), menu.selectedOptions[0].textContent]));
  history.replaceState(null, "", `?${query}${location.hash}`);
}

// Plotly's labels are escaped. A spreadsheet must not take text for a formula.
function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${unescapeLabel(value).replace(/^(?=\s*[=+\-@]|['\t\r\n])/, "'").replaceAll('"', '""')}"`;
}

function formatCsv({ data, layout }, condition) {
  const rows = [["condition", "panel", "series", "x", "y", "label", "value", "ci_low", "ci_high", "unit"]];
  const getTitle = key => (layout[key] ?? {}).title?.text;
  const xAxes = Object.keys(layout).filter(key => key.startsWith("xaxis"));
  for (const trace of data.filter(trace => trace.name || trace.type === "heatmap")) {
    const suffix = trace.xaxis?.slice(1) ?? "", isHorizontal = trace.orientation === "h";
    const [left, right] = layout["xaxis" + suffix]?.domain ?? [0, 1], yDomain = layout["yaxis" + suffix]?.domain ?? [0, 1];
    // A subplot's title, and the title of a shared axis, may belong to another subplot of its column or row.
    const titles = (layout.annotations ?? []).filter(note => note.xref === "paper" && left < note.x && note.x < right);
    const panel = (titles.find(note => note.y === yDomain[1]) ?? titles[0])?.text ?? "";
    const shared = xAxes.map(key => isHorizontal ? key : key.replace("xaxis", "yaxis"))
      .filter(key => layout[key].domain?.[0] === (isHorizontal ? left : yDomain[0]));
    const unit = [(isHorizontal ? "xaxis" : "yaxis") + suffix, ...shared].map(getTitle).find(Boolean) ?? layout.meta?.unit;
    const addRow = (...cells) => rows.push([condition, panel, ...cells]);
    if (trace.type === "heatmap") {
      trace.y.forEach((y, row) => trace.x.forEach((x, column) => {
        const interval = trace.customdata?.[row][column];
        const [low, high, value] = interval ?? [null, null, trace.z[row][column]];
        const heatUnit = interval ? layout.meta?.unit : null;
        addRow(null, x, y, trace.text?.[row][column], value, low, high, heatUnit ?? layout.coloraxis.colorbar.title.text);
      }));
    } else if (trace.fill) {  // a band's outline runs along its top and back along its bottom
      trace.x.slice(0, trace.x.length / 2).forEach((x, index) =>
        addRow(trace.name, x, null, null, null, trace.y.at(-1 - index), trace.y[index], unit));
    } else {
      const [positions, values] = isHorizontal ? [trace.y, trace.x] : [trace.x, trace.y];
      values.forEach((value, index) => {
        const position = typeof positions[index] === "string" ? positions[index].replaceAll("<br>", " ").trim() : positions[index];
        addRow(trace.name, position, null, trace.hovertext?.[index], value, ...(trace.customdata?.[index] ?? [null, null]), unit);
      });
    }
  }
  return rows.map(row => row.map(formatCell).join(",")).join("\n") + "\n";
}

async function saveFigure(panel, kind) {
  const figure = getFigure(panel), link = document.createElement("a");
  const condition = [panel.condition, figure.condition].filter(Boolean).join("-");
  link.download = [panel.name, condition].filter(Boolean).join("-") + "." + kind;
  link.href = kind === "csv"
    ? "data:text/csv;charset=utf-8," + encodeURIComponent(formatCsv(figure, [figure.layout.title.text, panel.condition].filter(Boolean).join("; ")))
    : await Plotly.toImage(structuredClone(figure), { format: "svg", width: 900, height: figure.layout.height });
  link.click();
}

for (const panel of panels) {
  for (const button of document.querySelectorAll(`#${panel.name} button`)) button.onclick = () => saveFigure(panel, button.dataset.as);
}
for (const menu of menus) {
  menu.onchange = () => {
    writeChoicesToUrl();
    drawPanels(panel => panel.menus.includes(getMenuName(menu)));
  };
}
for (const section of document.querySelectorAll("details")) {
  section.ontoggle = () => drawPanels(panel => section.contains(getPlot(panel)));
}
document.getElementById("jump")?.addEventListener("click", event => {
  selectChoices(Object.entries(event.currentTarget.dataset));
  writeChoicesToUrl();
  drawPanels();
});
narrow.addEventListener("change", () => drawPanels());
// This also follows Back, after which a browser may restore the menus without an event.
addEventListener("pageshow", () => {
  selectChoices(new URLSearchParams(location.search));
  drawPanels();
});
