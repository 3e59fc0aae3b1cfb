// Lists the text on a page that is cut off, out of view, or has a contrast under 4.5.
async () => {
  // The page hears of a new size only with the next frame, and draws its charts again then.
  await new Promise(requestAnimationFrame);
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const [faults, walker] = [[], document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT)];
  while (walker.nextNode()) {
    const [text, element, range] = [walker.currentNode.data.trim(), walker.currentNode.parentElement, new Range()];
    range.selectNode(walker.currentNode);
    const box = range.getBoundingClientRect();
    if (!text || !box.width) continue;
    const ancestors = [];
    for (let it = element; it; it = it.parentElement) ancestors.unshift(it);

    const style = getComputedStyle(element);
    const behind = ancestors.map((it) => getComputedStyle(it).backgroundColor);
    const shades = [luminance(behind), luminance([...behind, element instanceof SVGElement ? style.fill : style.color])];
    const contrast = (Math.max(...shades) + 0.05) / (Math.min(...shades) + 0.05);
    if (contrast < 4.5 || ancestors.some((it) => getComputedStyle(it).opacity < 1)) faults.push(`faint: ${text}`);

    const frames = ancestors.filter((it, index) => !index || getComputedStyle(it).overflowX !== "visible");
    const cuts = ({ left, right }) => box.left < left - 1 || box.right > right + 1;
    if (frames.some((it) => cuts(it.getBoundingClientRect()))) faults.push(`cut off: ${text}`);
  }
  return faults;
}
