// Chosen files, or a folder, as one tar. The Blob only refers to the files, so nothing is read into memory.

const BLOCK = 512;
const encoder = new TextEncoder();
const padding = (size) => new Uint8Array(-size & (BLOCK - 1));

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(encoder.encode(text), offset);
  put(0, "entry");
  put(124, size.toString(8).padStart(11, "0"));
  put(148, " ".repeat(8));
  put(156, type);
  put(257, "ustar  ");
  put(148, `${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`);
  return block;
}

/** Every name goes in a GNU long-name entry, which takes any length. */
export function tarOf(files) {
  const parts = [...files].flatMap((file) => {
    const name = encoder.encode(`${file.webkitRelativePath || file.name}\0`);
    return [header("L", name.length), name, padding(name.length), header("0", file.size), file, padding(file.size)];
  });
  return new Blob([...parts, new Uint8Array(2 * BLOCK)]);
}
