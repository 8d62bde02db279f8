"""An audit for people: one self-contained HTML page, and a Markdown summary for a CI comment."""

from .gallery import lost_images
from .pages import as_html, as_markdown

__all__ = ["as_html", "as_markdown", "lost_images"]
