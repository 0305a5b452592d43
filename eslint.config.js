import js from "@eslint/js";

export default [{ ignores: [".venv", "**/dist"] }, js.configs.recommended];
