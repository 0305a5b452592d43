import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv", "**/dist"] },
  js.configs.recommended,
  { files: ["js/**", "tests/js/**"], languageOptions: { globals: globals.browser } },
  { files: ["tests/js/node/**"], languageOptions: { globals: globals.node } },
];
